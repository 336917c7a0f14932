import json
from pathlib import Path

import pytest
import torch

import tasksuite as ts
from tasksuite.environments import karel
from tasksuite.environments.karel.records import serialize_grid

PROGRAM_TEXTS = {"a": "DEF run m( WHILE c( frontIsClear c) w( move w) m)", "b": "DEF run m( putMarker turnLeft m)"}
SUPPORT_COUNT = 30


@pytest.mark.slow
def test_programs_are_consistent_with_support_and_generalise():
    family = ts.family("karel", shots=20)
    episode = family.episodes("val", range(60))
    prediction = ts.play(ts.learner("karel-search", family), episode).predictions[0]
    assert torch.equal(karel.run(prediction.program, episode.support.x)[:, 0], episode.support.y)
    assert (prediction.y == episode.key.y).flatten(1).all(1).sum() >= 59


def test_small_budget_limits_accuracy():
    family = ts.family("karel", shots=20)
    assert ts.evaluate("karel-search", family, split="val", episodes=60, options={"learner.budget": 5})[0].mean < 0.2


@pytest.fixture(scope="module")
def input_grids():
    return ts.family("karel", shots=40).episodes("val", [0]).support.x[0]


@pytest.fixture(scope="module")
def examples_by_task(input_grids):
    """The JSON input-output pairs of each program in `PROGRAM_TEXTS`."""
    output_grids = karel.run(karel.parse(list(PROGRAM_TEXTS.values())), input_grids)
    return {
        task: [
            {"inpgrid_json": serialize_grid(input_grid), "outgrid_json": serialize_grid(output_grid)}
            for input_grid, output_grid in zip(input_grids.numpy(), task_outputs, strict=True)
        ]
        for task, task_outputs in zip(PROGRAM_TEXTS, output_grids.numpy(), strict=True)
    }


def assert_predict_prints_programs(cli, arguments, examples_by_task):
    """Query each task with its last example, which is not in the support."""
    last_examples = {task: examples[-1] for task, examples in examples_by_task.items()}
    queries = [{"inpgrid_json": example["inpgrid_json"], "task": task} for task, example in last_examples.items()]
    Path("query.jsonl").write_text("\n".join(map(json.dumps, queries)))
    _, output, _ = cli(f"predict {arguments} --query query.jsonl --json")
    expected = [(PROGRAM_TEXTS[task], example["outgrid_json"]) for task, example in last_examples.items()]
    assert [(row["program"], row["prediction"]) for row in json.loads(output)] == expected


def test_predictor_saved_from_nested_json_prints_programs(cli, examples_by_task):
    tasks = [{"task": task, "examples": examples[:SUPPORT_COUNT]} for task, examples in examples_by_task.items()]
    Path("support.json").write_text(json.dumps(tasks, indent=2))
    status, _, _ = cli("predict karel-search --support support.json --save predictor")
    assert status == 0
    assert_predict_prints_programs(cli, "predictor", examples_by_task)


def test_predict_from_json_lines_prints_programs(cli, examples_by_task):
    records = [
        example | {"task": task} for task, examples in examples_by_task.items() for example in examples[:SUPPORT_COUNT]
    ]
    Path("support.jsonl").write_text("\n\n".join(map(json.dumps, records)))
    assert_predict_prints_programs(cli, "karel-search --support support.jsonl", examples_by_task)


def test_contradictory_support_gives_no_program(input_grids, examples_by_task):
    support = [examples_by_task["a"][0], examples_by_task["b"][0]]
    answers = ts.predict("karel-search", support, input_grids[:1], options={"learner.budget": 100})
    assert answers[0].prediction == {"crashed": True}
    assert "no program" in answers.notes[0]


def test_support_that_is_not_json_is_rejected(cli, examples_by_task):
    Path("other.csv").write_text("a,b\n1,2\n")
    Path("query.jsonl").write_text(json.dumps({"inpgrid_json": examples_by_task["a"][0]["inpgrid_json"]}))
    _, _, errors = cli("predict karel-search --support other.csv --query query.jsonl")
    assert "Line 1 of other.csv is not JSON" in errors


@pytest.fixture(scope="module")
def true_program():
    """The text of the program of test episode 2."""
    _, programs = ts.family("karel").solved("test", [2])
    return karel.text(programs[0])


@pytest.mark.slow
def test_report_lists_programs_only_for_learners_that_find_them(true_program, tmp_path):
    outcome = ts.compare("karel", ["karel-search", "copy"], out=tmp_path / "study", episodes=12)
    report = (outcome.path / "report.html").read_text()
    assert true_program in report
    assert "programs of karel-search" in report
    assert "programs of copy" not in report
    assert "by kind" in report


@pytest.mark.slow
def test_figure_prints_true_and_inferred_programs(true_program):
    (axes,) = ts.show("karel", learner="karel-search", index=2).axes
    assert f"Program: {true_program}\nFound: " in axes.texts[-1].get_text()


def test_family_without_language_is_rejected():
    with pytest.raises(ts.UsageError, match="needs a language"):
        ts.learner("karel-search", ts.family("sinusoid"))
