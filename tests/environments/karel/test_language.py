import json
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tasksuite as ts
from tasksuite.environments import karel
from tasksuite.environments.karel import syntax
from tasksuite.environments.karel.opcodes import ACTIONS, OPCODE_COUNT, PREDICATES
from tasksuite.environments.karel.records import parse_examples, parse_world, serialize_grid
from tasksuite.grids import HEADINGS, decode_planes, planes

SEEDED_SETTINGS = settings(derandomize=True, deadline=None, max_examples=200)
CONDITIONS = st.sampled_from(
    [template.format(predicate) for predicate in PREDICATES for template in ("c( {} c)", "c( not c( {} c) c)")]
)


def build_constructs(statements):
    blocks = st.lists(statements, min_size=1, max_size=3).map(" ".join)
    return st.one_of(
        st.builds("REPEAT R={} r( {} r)".format, st.integers(0, 19), blocks),
        st.builds("WHILE {} w( {} w)".format, CONDITIONS, blocks),
        st.builds("IF {} i( {} i)".format, CONDITIONS, blocks),
        st.builds("IFELSE {} i( {} i) ELSE e( {} e)".format, CONDITIONS, blocks, blocks),
    )


STATEMENTS = st.recursive(st.sampled_from(ACTIONS), build_constructs, max_leaves=5)
PROGRAM_TEXTS = st.lists(STATEMENTS, min_size=1, max_size=3).map(" ".join).map("DEF run m( {} m)".format)


def sample_world(rng):
    row_count, column_count = rng.integers(1, 17, 2).tolist()
    cells = [f"{row}:{column}" for row, column in product(range(row_count), range(column_count))]
    hero, *other_cells = rng.permutation(cells)
    walls = other_cells[: int(rng.random() * 0.3 * len(other_cells))]
    marker_probability = rng.random()
    marked_cells = [cell for cell in cells if cell not in walls and rng.random() < marker_probability]
    return {
        "rows": row_count,
        "cols": column_count,
        "hero": f"{hero}:{rng.choice(HEADINGS)}",
        "blocked": " ".join(walls),
        "markers": " ".join(f"{cell}:{rng.integers(1, 11)}" for cell in marked_cells),
    }


WORLDS = [sample_world(np.random.default_rng(seed)) for seed in range(24)]
GRIDS = torch.from_numpy(np.stack([parse_world(world) for world in WORLDS]))
SMALL_WORLD = {"rows": 2, "cols": 3, "hero": "0:0:north", "blocked": "1:1", "markers": "0:2:10"}


def run_text(text, world=SMALL_WORLD):
    grids = torch.from_numpy(parse_world(world))[None]
    return serialize_grid(karel.run(karel.parse([text]), grids)[0, 0].numpy())


@pytest.mark.slow
@SEEDED_SETTINGS
@given(st.lists(PROGRAM_TEXTS, min_size=1, max_size=3))
def test_interpreter_matches_reference_tree_walk(oracle, texts):
    outputs = karel.run(karel.parse(texts), GRIDS).numpy()
    for text, program_outputs in zip(texts, outputs, strict=True):
        for world, output in zip(WORLDS, program_outputs, strict=True):
            expected = oracle.run_program(oracle.parse_tree(text), oracle.World(world))
            output_world = serialize_grid(output)
            assert output_world["crashed"] == (expected is None)
            if expected is not None:
                assert oracle.World(output_world).get_state() == expected.get_state()


@pytest.mark.slow
@SEEDED_SETTINGS
@given(PROGRAM_TEXTS)
def test_program_round_trips_through_text_tree_and_alternative_spellings(oracle, text):
    program = karel.parse(text)
    assert karel.text(program) == text
    equivalent_texts = (
        text.upper().replace("( ", "(").replace("=", " = "),
        text.removeprefix("DEF run m( ").removesuffix(" m)").replace(" ", ",\t"),
        " ".join(syntax.iter_tree_tokens({"run": oracle.parse_tree(text)})),
    )
    for equivalent_text in equivalent_texts:
        assert torch.equal(karel.parse(equivalent_text), program)


@pytest.mark.slow
@SEEDED_SETTINGS
@given(PROGRAM_TEXTS, st.data())
def test_mutated_text_is_rejected_by_token_or_round_trips(text, data):
    tokens = text.split()
    start = data.draw(st.integers(0, len(tokens)))
    replacement = data.draw(st.lists(st.sampled_from(tokens) | st.text(max_size=6), max_size=2))
    tokens[start : start + data.draw(st.integers(0, 2))] = replacement
    try:
        program = karel.parse(" ".join(tokens))
    except ts.UsageError as error:
        assert "token " in str(error)
        assert len(str(error)) < 400
    else:
        assert torch.equal(karel.parse(karel.text(program)), program)


@pytest.mark.slow
def test_random_bytes_terminate_and_succeed_only_if_well_formed():
    rng = np.random.default_rng(0)
    shape = (20_000, 7)
    opcodes = np.where(rng.random(shape) < 0.7, rng.integers(0, 7, shape), rng.integers(0, OPCODE_COUNT + 9, shape))
    programs = torch.from_numpy(opcodes.astype(np.uint8))
    success_flags = karel.LANGUAGE.is_successful(karel.run(programs, GRIDS[:2])).any(1)
    texts = list(map(karel.text, programs))
    assert 1000 < sum(map(bool, texts)) < 19_000
    for program, text, has_succeeded in zip(programs, texts, success_flags, strict=True):
        if text:
            assert program.numpy().tobytes().startswith(syntax.parse_program(text))
        else:
            assert not has_succeeded


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("DEF run m( move jump m)", "token 5 is 'jump'"),
        ("DEF run m( m)", "token 4 is 'm\\)', but it must be a statement"),
        ("DEF run m( move", "token 5 is missing"),
        ("DEF run m( move m) move", "has ended"),
        ("REPEAT R=20 r( move r)", "R=0 to R=19"),
        ("IF c( wall c) i( move i)", "frontIsClear"),
        ("IF c( frontIsClear c) i( move i) ELSE e( move e)", "token 8 is 'ELSE'"),
        ("move " * 10**6, "token 201.*at most 200 statements"),
        ("REPEAT R=1 r( " * 10**5, "token 61.*20 deep"),
        ("IF " + "c( not " * 10**5, "20 deep"),
    ],
    ids=lambda value: value[:30],
)
def test_syntax_error_names_token(text, message):
    with pytest.raises(ts.UsageError, match=message):
        karel.parse(text)


def test_north_is_next_row_and_east_is_next_column():
    assert run_text("move")["hero"] == "1:0:north"
    assert run_text("turnRight move")["hero"] == "0:1:east"


@pytest.mark.parametrize(
    "text",
    ["move move", "move turnRight move", "pickMarker", "WHILE c( noMarkersPresent c) w( turnLeft w)"],
    ids=["boundary", "wall", "empty cell", "infinite loop"],
)
def test_invalid_run_crashes(text):
    assert run_text(text)["crashed"]


def test_tick_limit_is_200():
    text = "REPEAT R=10 r( REPEAT R=9 r( turnLeft r) turnLeft r) REPEAT R=0 r( move r)"  # 10 * (1 + 18 + 1) ticks
    assert not run_text(text)["crashed"]
    assert run_text(f"{text} turnLeft")["crashed"]


def test_cell_capacity_is_101_markers():
    text = "REPEAT R=13 r( " + "putMarker " * 7 + "r)"  # Adds 91 to the cell's 10.
    world = SMALL_WORLD | {"hero": "0:2:west"}
    assert run_text(text, world)["markers"] == "0:2:101"
    assert run_text(f"{text} putMarker", world)["crashed"]


def test_world_matches_published_sparse_tensor():
    boundary = [(row, column) for row, column in product(range(4), range(5)) if row in (0, 3) or column in (0, 4)]
    entries = [(0, 1, 1), (4, 2, 2), (15, 1, 3), *((5, row, column) for row, column in boundary)]
    indices = sorted(324 * plane + 18 * row + column for plane, row, column in entries)
    grid = parse_world(SMALL_WORLD)
    assert planes(torch.from_numpy(grid)).flatten().nonzero()[:, 0].tolist() == indices
    record = {"inpgrid_tensor": " ".join(f"{index}:1" for index in indices)}
    assert (parse_examples(record, ("inpgrid",)) == grid).all()


def test_grids_round_trip_through_planes():
    for encoded_grid, grid in zip(planes(GRIDS).numpy(), GRIDS.numpy(), strict=True):
        assert (decode_planes(encoded_grid) == grid).all()


def test_planes_have_published_shape_for_small_grids():
    assert planes(ts.family("karel").episodes("test", [0]).support.x).shape == (1, 5, 16, 18, 18)


def test_interpreter_reproduces_published_outputs(published_directory):
    records = list(map(json.loads, (published_directory / "neurtasksyn_test.jsonl").read_text().splitlines()))
    assert len(records) == 103
    for record in records:
        text = " ".join(syntax.iter_tree_tokens(record["program_json"]))
        x, y = torch.from_numpy(parse_examples(record["task"])).unbind(1)
        assert torch.equal(karel.run(karel.parse([text]), x)[0], y), text


@pytest.fixture(scope="module")
def programs_by_length():
    return {length: karel.LANGUAGE.enumerate_programs(length, 10**6) for length in range(1, 6)}


@pytest.mark.slow
def test_enumeration_omits_redundant_action_pairs(programs_by_length):
    assert [len(programs_by_length[length]) for length in (1, 2)] == [5, 16]


def test_enumeration_limit_returns_prefix(programs_by_length):
    assert torch.equal(karel.LANGUAGE.enumerate_programs(5, 9), programs_by_length[5][:9])


def test_enumerated_programs_are_well_formed_and_distinct(programs_by_length):
    texts = [karel.text(program) for programs in programs_by_length.values() for program in programs]
    assert all(texts)
    assert len(set(texts)) == len(texts)


@pytest.mark.slow
@pytest.mark.parametrize(
    "template",
    [
        "{} {}",
        "{} {} {} {}",
        "{} WHILE c( not c( markersPresent c) c) w( {} w)",
        "REPEAT R=3 r( {} {} r)",
        "IFELSE c( noMarkersPresent c) i( {} i) ELSE e( {} e)",
    ],
)
def test_enumeration_contains_equivalent_of_every_short_program(programs_by_length, template):
    for actions in product(ACTIONS, repeat=template.count("{")):
        outputs = karel.run(karel.parse([template.format(*actions)]), GRIDS)[0]
        is_successful = karel.LANGUAGE.is_successful(outputs)
        x = GRIDS[is_successful]
        y = outputs[is_successful]
        has_equivalent = any(
            len(karel.LANGUAGE.find_consistent_programs(programs, x, y, 1)) for programs in programs_by_length.values()
        )
        assert has_equivalent or torch.equal(x, y), actions
