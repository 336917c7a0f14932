import json
from pathlib import Path

import pytest

FAMILY_SOURCE = '''
from dataclasses import dataclass
from tasksuite.families.curves import Line

@dataclass(frozen=True)
class Steep(Line):
    """Steep lines."""

    shots: int = 7
    steepness: float = 2.0
    """The slope
    multiplier."""
'''


def list_options(cli, name):
    status, output, errors = cli(f"list {name} --json")
    assert status == 0, errors
    return {option["name"]: option for option in json.loads(output)["options"]}


@pytest.mark.slow
def test_user_family_lists_its_field_docstrings_and_defaults(cli):
    Path("steep.py").write_text(FAMILY_SOURCE)
    options = list_options(cli, "steep.py:Steep")
    assert options["steepness"] == {"name": "steepness", "default": "2.0", "description": "The slope multiplier."}
    assert options["shots"] == list_options(cli, "line")["shots"] | {"default": "7"}


def test_family_lists_only_applicable_wrappers(cli):
    options = list_options(cli, "line")
    assert "label_noise" in options
    assert "shear" not in options


def test_learner_alias_lists_its_preset(cli):
    assert list_options(cli, "fomaml")["first_order"]["default"] == "true"
    assert list_options(cli, "maml")["first_order"]["default"] == "false"


def test_training_options_give_the_standard_term(cli):
    status, output, _ = cli("list train")
    assert status == 0
    assert "GAE" in output.partition("train.smoothing (default: 0.9)")[2].splitlines()[1]


def test_unknown_name_suggests_a_learner(cli):
    status, _, errors = cli("list protonett")
    assert status == 2
    assert "Did you mean 'protonet'" in errors
