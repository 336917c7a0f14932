import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tasksuite as ts
from tasksuite.core.terminal import escape_controls

CLEAR_SCREEN = "\x1b[2J"


@pytest.mark.parametrize(
    ("text", "expected"),
    [(CLEAR_SCREEN, r"\x1b[2J"), ("a\rb", r"a\rb"), ("\x9b", r"\x9b"), ("\u202e", r"\u202e"), ("é\n猫", "é\n猫")],
)
def test_control_characters_become_escape_sequences(text, expected):
    assert escape_controls(text) == expected


@given(st.text())
def test_single_line_output_has_no_control_character(text):
    categories = {unicodedata.category(character) for character in escape_controls(text, keep_newlines=False)}
    assert "Cc" not in categories


def test_usage_error_message_is_escaped():
    assert str(ts.UsageError(f"class {CLEAR_SCREEN}")) == r"class \x1b[2J"


def test_predict_command_escapes_class_names(cli):
    Path("support.csv").write_text(f"level,kind\n1,{CLEAR_SCREEN}low\n9,high\n")
    Path("query.csv").write_text("level\n2\n")
    status, output, errors = cli("predict nearest --support support.csv --query query.csv --set family.label=kind")
    assert status == 0
    assert r"\x1b[2Jlow" in output
    assert "\x1b" not in output + errors
