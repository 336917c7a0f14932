"""Conversion between Karel's published token syntax, its JSON syntax trees and its bytecode."""

import re
from collections.abc import Iterator
from typing import Any

from tasksuite.core.errors import UsageError
from tasksuite.environments.karel.opcodes import (
    ACTIONS,
    CONDITION_COUNT,
    CONSTRUCTS,
    ELSE,
    END,
    IFELSE,
    MAX_REPEAT_COUNT,
    MOVE,
    NEGATION_OFFSET,
    PREDICATES,
    REPEAT,
)

MAX_STATEMENTS = 200
MAX_DEPTH = 20

# A bracket such as `w(`, a repeat count, a word, or any other character except a separator.
_TOKEN_PATTERN = re.compile(r"""[mrwiec][()]|r\s{0,9}=\s{0,9}-?\w+|\w+|[^\s,;"']""", re.IGNORECASE)
_ACTION_OPCODES = {name.lower(): opcode for opcode, name in enumerate(ACTIONS, MOVE)}
_PREDICATE_INDICES = {name.lower(): index for index, name in enumerate(PREDICATES)}
_REPEAT_COUNTS = {f"r={count}": count for count in range(MAX_REPEAT_COUNT + 1)}
_BRACKET_LETTERS = {"repeat": "r", "while": "w", "if": "i", "ifelse": "i"}


class _Parser:
    """A recursive-descent parser. It tokenizes lazily, so it rejects a long text as soon as it exceeds a limit."""

    def __init__(self, source: str) -> None:
        self._matches = _TOKEN_PATTERN.finditer(source)
        self._token_number = 0
        self._statement_count = 0
        self._opcodes = bytearray()
        self._advance_token()

    def parse_program(self) -> bytes:
        if self._token == "def":
            self._expect_tokens("DEF", "run", "m(")
            self._parse_block("m)", depth=0)
        else:
            self._parse_block("", depth=0)
        if self._token:
            raise self._create_error("the program has ended")
        return bytes([*self._opcodes, END])

    def _parse_block(self, closing_token: str, depth: int) -> None:
        """Parse one or more statements, and then `closing_token`, which is empty for the end of the text."""
        self._parse_statement("a statement", depth)
        while self._token != closing_token:
            self._parse_statement(f"a statement or {closing_token!r}" if closing_token else "a statement", depth)
        if closing_token:
            self._advance_token()

    def _parse_statement(self, expected_description: str, depth: int) -> None:
        self._statement_count += 1
        if self._statement_count > MAX_STATEMENTS:
            raise self._create_error(f"a program has at most {MAX_STATEMENTS} statements")
        if self._token not in CONSTRUCTS:
            self._opcodes.append(self._parse_choice(_ACTION_OPCODES, expected_description))
            return
        self._validate_depth(depth)
        base_opcode = CONSTRUCTS[self._token]
        letter = _BRACKET_LETTERS[self._token]
        self._advance_token()
        if base_opcode == REPEAT:
            operand = self._parse_choice(_REPEAT_COUNTS, f"R=0 to R={MAX_REPEAT_COUNT}")
        else:
            operand = self._parse_condition(depth=0)
        self._opcodes.append(base_opcode + operand)
        self._expect_tokens(f"{letter}(")
        self._parse_block(f"{letter})", depth + 1)
        if base_opcode == IFELSE:
            self._expect_tokens("ELSE", "e(")
            self._opcodes.append(ELSE)
            self._parse_block("e)", depth + 1)
        self._opcodes.append(END)

    def _parse_condition(self, depth: int) -> int:
        self._expect_tokens("c(")
        if self._token == "not":
            self._validate_depth(depth)
            self._advance_token()
            condition = (self._parse_condition(depth + 1) + NEGATION_OFFSET) % CONDITION_COUNT
        else:
            condition = self._parse_choice(_PREDICATE_INDICES, f"not, {', '.join(PREDICATES[:-1])} or {PREDICATES[-1]}")
        self._expect_tokens("c)")
        return condition

    def _parse_choice(self, values_by_token: dict[str, int], expected_description: str) -> int:
        value = values_by_token.get(self._token)
        if value is None:
            raise self._create_error(f"it must be {expected_description}")
        self._advance_token()
        return value

    def _expect_tokens(self, *expected_tokens: str) -> None:
        for expected_token in expected_tokens:
            if self._token != expected_token.lower():
                raise self._create_error(f"it must be {expected_token!r}")
            self._advance_token()

    def _advance_token(self) -> None:
        match = next(self._matches, None)
        self._token_number += 1
        self._raw_token = match[0] if match else ""
        self._token = "".join(self._raw_token.lower().split())

    def _validate_depth(self, depth: int) -> None:
        if depth == MAX_DEPTH:
            raise self._create_error(f"nesting is at most {MAX_DEPTH} deep")

    def _create_error(self, reason: str) -> UsageError:
        token_description = repr(self._raw_token[:40]) if self._raw_token else "missing"
        return UsageError(f"token {self._token_number} is {token_description}, but {reason}.")


def parse_program(source: str) -> bytes:
    """Compile the text of a program to opcodes.

    Args:
        source: Tokens in any letter case. The enclosing `DEF run m(` and `m)` are optional, and two `not` cancel.

    Raises:
        UsageError: If the text is malformed or exceeds a limit. The message is a clause, for the caller to prefix with
            the location of the text.
    """
    return _Parser(source).parse_program()


def format_program(program: bytes) -> str:
    """Return the text of a well-formed `program`, in the published token syntax."""
    tokens = ["DEF run m("]
    closing_tokens = ["m)"]
    for opcode in program:
        if opcode == END:
            tokens.append(closing_tokens.pop())
            if not closing_tokens:
                break
        elif opcode == ELSE:
            tokens.append("i) ELSE e(")
            closing_tokens[-1] = "e)"
        elif opcode < ELSE:
            tokens.append(ACTIONS[opcode - MOVE])
        else:
            construct = next(name for name in reversed(CONSTRUCTS) if CONSTRUCTS[name] <= opcode)
            operand = opcode - CONSTRUCTS[construct]
            operand_text = f"R={operand}" if construct == "repeat" else _format_condition(operand)
            letter = _BRACKET_LETTERS[construct]
            tokens.append(f"{construct.upper()} {operand_text} {letter}(")
            closing_tokens.append(f"{letter})")
    return " ".join(tokens)


def _format_condition(condition: int) -> str:
    predicate_text = f"c( {PREDICATES[condition % NEGATION_OFFSET]} c)"
    return f"c( not {predicate_text} c)" if condition >= NEGATION_OFFSET else predicate_text


def iter_tree_tokens(node: Any) -> Iterator[str]:
    """Yield the tokens of a published `program_json` syntax tree. An invalid tree yields tokens that fail to parse."""
    if isinstance(node, list):
        for child in node:
            yield from iter_tree_tokens(child)
        return
    if not isinstance(node, dict):
        yield str(node)
        return
    if "run" in node or node.get("type") == "run":
        yield from ("DEF run m(", *iter_tree_tokens(node.get("run", node.get("body"))), "m)")
        return
    construct = str(node.get("type")).lower()
    if construct not in CONSTRUCTS:
        yield str(node.get("type"))
        return
    letter = _BRACKET_LETTERS[construct]
    yield construct
    if construct == "repeat":
        yield f"R={node.get('times')}"
    else:
        yield from _list_condition_tokens(node.get("condition"))
    yield from (f"{letter}(", *iter_tree_tokens(node.get("ifBody", node.get("body"))), f"{letter})")
    if construct == "ifelse":
        yield from ("ELSE e(", *iter_tree_tokens(node.get("elseBody")), "e)")


def _list_condition_tokens(node: Any) -> list[str]:
    """Return the tokens of a condition, which is a node of a `program_json` syntax tree or a predicate's name."""
    name = str(node.get("type") if isinstance(node, dict) else node)
    if not name.startswith("not"):
        return ["c(", name, "c)"]
    # A negation is either a `not` node or a prefix, as in `notFrontIsClear`.
    operand = node.get("condition") if name == "not" and isinstance(node, dict) else name.removeprefix("not")
    return ["c( not", *_list_condition_tokens(operand), "c)"]
