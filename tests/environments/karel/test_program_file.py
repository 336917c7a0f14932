import json
from collections import Counter
from pathlib import Path

import pytest
import torch

import tasksuite as ts
from tasksuite.environments import karel
from tasksuite.environments.karel.records import serialize_grid
from tasksuite.grids import planes

pytestmark = pytest.mark.slow

VALID_PROGRAM = "DEF run m( IF c( markersPresent c) i( turnLeft i) move m)"


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_file_family(content):
    Path("programs.txt").write_text(content)
    return ts.family("karel", programs="programs.txt")


def encode_grid(grid, encoding):
    if encoding == "json":
        return serialize_grid(grid.numpy())
    return " ".join(f"{index}:1" for index in planes(grid).flatten().nonzero()[:, 0].tolist())


def sample_records(count, encoding="json"):
    """Return `count` published records of 6 examples from the val split, and their output grids."""
    episode, programs = ts.family("karel", shots=6).solved("val", range(count))
    records = []
    for program, inputs, outputs in zip(programs, episode.support.x, episode.support.y, strict=True):
        examples = [
            {f"inpgrid_{encoding}": encode_grid(x, encoding), f"outgrid_{encoding}": encode_grid(y, encoding)}
            for x, y in zip(inputs, outputs, strict=True)
        ]
        records.append({"program_tokens": karel.text(program).split(), "examples": examples})
    return records, episode.support.y


@pytest.fixture
def text_family():
    lines = [
        "# a comment",
        VALID_PROGRAM,
        "",
        "pickMarker putMarker",  # No effect.
        "REPEAT R=19 r( move r)",  # Always crashes.
        "putMarker IF c( markersPresent c) i( move i)",  # The condition is always true.
    ]
    return create_file_family("\ufeff" + "\r\n".join(lines))


def test_usable_programs_get_sampled_grids(text_family):
    (support, *_), programs = text_family.solved("all", range(6))
    episode_counts = Counter(map(karel.text, programs))
    assert sorted(episode_counts.values()) == [3, 3]
    assert VALID_PROGRAM in episode_counts
    assert torch.equal(karel.run(programs[:, None], support.x)[:, 0], support.y)


def test_warnings_name_line_of_each_defective_program(text_family):
    _, no_effect, no_valid_grids, uncovered_branch = text_family.notes("all")
    assert no_effect.endswith("no effect: line 4.")
    assert no_valid_grids.endswith("cell: line 5.")
    assert uncovered_branch.endswith("covers: line 6.")


def test_eval_prints_file_warnings(text_family, cli):
    command = "eval karel-search --family karel --set family.programs=programs.txt --split all --episodes 4"
    status, stdout, _ = cli(command)
    assert status == 0
    assert "line 5" in stdout


def test_checksum_changes_with_file_content(text_family):
    original_checksum = text_family.checksum
    assert create_file_family(VALID_PROGRAM).checksum != original_checksum


def list_program_texts(family, split):
    _, programs = family.solved(split, range(9))
    return list(map(karel.text, programs))


def test_file_programs_get_same_split_as_sampled_programs():
    texts_by_split = {split: list_program_texts(ts.family("karel"), split) for split in ("train", "test")}
    family = create_file_family("\n".join(texts_by_split["train"] + texts_by_split["test"]))
    for split, texts in texts_by_split.items():
        assert set(list_program_texts(family, split)) == set(texts)
    with pytest.raises(ts.UsageError, match=r"None of the 18 programs.*val"):
        family.validate_split("val")


@pytest.fixture(params=["json", "tensor"])
def record_file(request):
    """A family of 3 valid records and one with the wrong program, and the valid records' output grids."""
    records, output_grids = sample_records(3, request.param)
    records.append(records[0] | {"program_tokens": ["turnLeft"] * 3 + ["putMarker"] * 4})
    return create_file_family("\n".join(map(json.dumps, records))), output_grids


def test_episodes_use_recorded_examples(record_file):
    family, expected_grids = record_file
    episode = family.episodes("val", range(3))
    grids = torch.cat([episode.support.y, episode.key.y], 1)[..., :8, :8]
    assert sorted(grids.tolist()) == sorted(expected_grids.tolist())


def test_evaluation_runs_one_episode_per_record(record_file):
    family, _ = record_file
    assert ts.evaluate("copy", family, split="val")[0].episodes == 3


def test_record_with_wrong_outputs_is_reported(record_file):
    family, _ = record_file
    assert "recorded output grids: line 4." in family.notes("val")[1]


def test_more_shots_than_examples_require_sampled_grids(record_file):
    family, _ = record_file
    with pytest.raises(ts.UsageError, match=r"need 7 examples.*own_grids"):
        family.with_size(shots=6).validate_split("val")
    assert family.with_options({"shots": 9, "own_grids": False}).episodes("val", [0]).support.x.shape[1] == 9


def test_records_passed_as_user_data_suggest_programs_option(record_file):
    with pytest.raises(ts.UsageError, match=r"family\.programs"):
        ts.evaluate("nearest", "programs.txt")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"run"', '"walk"', "line 2 .*token 2 is 'walk'"),
        ('"hero": "', '"hero": "9', "line 2 .*inpgrid_json of example 1 has '9.*outside the grid"),
        ('"rows": ', '"rows": 9', "1 to 16 rows"),
        ('"markers"', '"marker"', "has 'marker'"),
        ('"outgrid_json"', '"output"', "outgrid_json of example 1 is missing"),
        ('"program_tokens"', '"code"', "no program_tokens"),
        ("}]}", "}]", "Line 2 .*not JSON"),
        ('"examples": ', '"examples": ' + "[" * 10**5, "too deeply"),
    ],
    ids=range(8),
)
def test_malformed_record_error_names_line(old, new, message):
    records, _ = sample_records(2)
    first_line, second_line = map(json.dumps, records)
    with pytest.raises(ts.UsageError, match=message):
        create_file_family(f"{first_line}\n{second_line.replace(old, new, 1)}").validate_split("val")


def test_every_published_program_gets_grids(published_directory):
    family = ts.family("karel", programs=published_directory / "val_programs.txt")
    assert "all 300 programs" in family.notes("all")[0]
    assert ts.check_family(family)
