"""A reference Karel interpreter that walks a published syntax tree. It shares no code with the compiled one."""

MOVE_OFFSETS = {"north": (1, 0), "east": (0, 1), "south": (-1, 0), "west": (0, -1)}
HEADINGS = list(MOVE_OFFSETS)
CLOCKWISE_TURNS = {"frontIsClear": 0, "leftIsClear": -1, "rightIsClear": 1}
CONSTRUCT_TYPES = {"REPEAT": "repeat", "WHILE": "while", "IF": "if", "IFELSE": "ifElse"}


class CrashError(Exception):
    pass


class World:
    """The mutable state of a run, constructed from a published world object."""

    def __init__(self, world):
        self.row_count = world["rows"]
        self.column_count = world["cols"]
        row, column, self.heading = world["hero"].split(":")
        self.position = (int(row), int(column))
        self.tick_count = 0
        self.walls = {tuple(map(int, entry.split(":"))) for entry in world["blocked"].split()}
        marker_entries = (list(map(int, entry.split(":"))) for entry in world["markers"].split())
        self.markers = {(row, column): count for row, column, count in marker_entries}

    def copy_world(self):
        world = object.__new__(World)
        vars(world).update(vars(self), markers=dict(self.markers))
        return world

    def get_state(self):
        return self.position, self.heading, {cell: count for cell, count in self.markers.items() if count}

    def count_tick(self):
        self.tick_count += 1
        if self.tick_count > 200:
            raise CrashError

    def get_turned_heading(self, clockwise_turns):
        return HEADINGS[(HEADINGS.index(self.heading) + clockwise_turns) % 4]

    def find_clear_neighbor(self, clockwise_turns):
        """Return the adjacent cell in that direction, or None if it is a wall or outside the grid."""
        row_offset, column_offset = MOVE_OFFSETS[self.get_turned_heading(clockwise_turns)]
        row = self.position[0] + row_offset
        column = self.position[1] + column_offset
        is_inside = 0 <= row < self.row_count and 0 <= column < self.column_count
        return (row, column) if is_inside and (row, column) not in self.walls else None

    def evaluate_condition(self, condition):
        name = condition["type"]
        if name == "not":
            return not self.evaluate_condition(condition["condition"])
        if name in CLOCKWISE_TURNS:
            return self.find_clear_neighbor(CLOCKWISE_TURNS[name]) is not None
        return (self.markers.get(self.position, 0) > 0) == (name == "markersPresent")

    def evaluate_branch(self, node, covered_branches):
        self.count_tick()
        is_taken = self.evaluate_condition(node["condition"])
        covered_branches.add((id(node), is_taken))
        return is_taken

    def execute_action(self, action):
        self.count_tick()
        if action == "move":
            self.position = self.find_clear_neighbor(0)
        elif action.startswith("turn"):
            self.heading = self.get_turned_heading(1 if action == "turnRight" else -1)
        else:
            self.markers[self.position] = self.markers.get(self.position, 0) + (1 if action == "putMarker" else -1)
        if self.position is None or not 0 <= self.markers.get(self.position, 0) <= 101:
            raise CrashError

    def execute_block(self, block, covered_branches):
        for node in block:
            node_type = node["type"]
            if node_type == "repeat":
                for _ in range(node["times"]):
                    self.count_tick()
                    self.execute_block(node["body"], covered_branches)
            elif node_type == "while":
                while self.evaluate_branch(node, covered_branches):
                    self.execute_block(node["body"], covered_branches)
            elif node_type == "if":
                if self.evaluate_branch(node, covered_branches):
                    self.execute_block(node["body"], covered_branches)
            elif node_type == "ifElse":
                is_taken = self.evaluate_branch(node, covered_branches)
                self.execute_block(node["ifBody" if is_taken else "elseBody"], covered_branches)
            else:
                self.execute_action(node_type)


def run_program(tree, world, covered_branches=None):
    """Return a new `World` after the program, or None if it crashes. Adds branch outcomes to `covered_branches`."""
    world = world.copy_world()
    try:
        world.execute_block(tree, set() if covered_branches is None else covered_branches)
    except CrashError:
        return None
    return world


def parse_tree(text):
    """Return the statements of a well-formed program as published syntax-tree nodes."""
    tokens = iter(text.split()[3:])  # Skips `DEF run m(`.

    def parse_condition():
        next(tokens)  # c(
        condition = {"type": next(tokens)}
        if condition["type"] == "not":
            condition["condition"] = parse_condition()
        next(tokens)  # c)
        return condition

    def parse_construct(keyword):
        node = {"type": CONSTRUCT_TYPES[keyword]}
        if keyword == "REPEAT":
            node["times"] = int(next(tokens).removeprefix("R="))
        else:
            node["condition"] = parse_condition()
        next(tokens)  # The opening bracket.
        node["ifBody" if keyword == "IFELSE" else "body"] = parse_block()
        if keyword == "IFELSE":
            next(tokens)  # ELSE
            next(tokens)  # e(
            node["elseBody"] = parse_block()
        return node

    def parse_block():
        nodes = []
        for token in tokens:
            if token.endswith(")"):
                break
            nodes.append(parse_construct(token) if token in CONSTRUCT_TYPES else {"type": token})
        return nodes

    return parse_block()
