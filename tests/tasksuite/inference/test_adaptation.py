"""`predict` with untrained learners and built-in runs, and the `predict` command."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tasksuite as ts

FAST_OPTIONS = {"train.val_episodes": 4, "train.compile": False}
INPUTS = np.linspace(0, 10, 200)


def test_untrained_ridge_predicts_in_target_units():
    options = {"learner.backbone": "identity", "family.target": "y", "learner.penalty": 1e-3}
    support = pd.DataFrame({"x": INPUTS, "y": 3 * INPUTS + 500})
    (answer,) = ts.predict("ridge", support, pd.DataFrame({"x": [4.0]}), options=options)
    assert answer.prediction == pytest.approx(512, abs=0.01)
    assert 0 < answer.spread < 1


def test_untrained_learner_reads_pair_of_arrays():
    assert ts.predict("mean", (INPUTS, INPUTS), INPUTS[:1])[0].prediction == pytest.approx(5)


def test_run_of_built_in_family_reads_table_as_it_reads_arrays():
    run = ts.train("line", "transformer", steps=1, options=FAST_OPTIONS | {"learner.mixture": 2})
    x = INPUTS[:5]
    support = pd.DataFrame({"a": x, "b": x})
    (answer,) = ts.predict(run, support, pd.DataFrame({"a": [1.0]}), options={"family.target": "b"})
    (expected,) = ts.predict(run, (x, x), [1.0])
    assert answer.prediction == pytest.approx(expected.prediction)
    assert answer.spread > 0


def test_sampling_option_is_rejected_for_a_family_layout():
    with pytest.raises(ts.UsageError, match=r"family\.shots has no effect"):
        ts.adapt("nearest", "ratings.csv", family="cold-start", options={"family.shots": 3})


def test_command_saves_extends_and_queries_a_predictor(cli):
    Path("a.csv").write_text("message,kind\nwhere is my card,=card\nmy card is lost,=card\nchange my pin,pin\n")
    Path("b.csv").write_text("Message;Kind\nexchange rate for euros;rates\nforgot the pin;PIN\n")
    Path("q.csv").write_text('message\nlost card\n"the rate, for euros"\n')
    flags = "--set family.text=message --set family.label=kind --set learner.backbone=ngrams"
    assert cli(f"predict logistic --support a.csv --save saved {flags}")[0] == 0
    assert cli("predict saved --support b.csv --save saved")[0] == 0
    assert ts.load_predictor("saved").classes == ["=card", "pin", "rates"]

    _, output, _ = cli("predict saved --query q.csv")
    assert output.splitlines()[1].split()[:3] == ["lost", "card", "=card"]

    assert cli("predict saved --query q.csv --out answers.csv")[:2] == (0, "")
    header, first_row, second_row = csv.reader(Path("answers.csv").read_text("utf-8-sig").splitlines())
    assert header[:4] == ["input", "prediction", "probability", "p(=card)"]
    assert first_row[1] == "'=card"
    assert second_row[:2] == ["the rate, for euros", "rates"]


def assert_usage_error(cli, arguments, message):
    status, _, errors = cli(f"predict {arguments}")
    assert status == 2
    assert message in errors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nearest --support one --query many", "all of the class 'a'"),
        ("nearest --support many --query empty", "no images in empty"),
        ("nearest --support many --query absent", "absent, which --query names"),
        ("nearest --support many", "Give --query"),
        ("nearest --query many", "--support"),
        ("nearest --support many --query t.csv", "must be images, but t.csv is a table"),
        ("nearest --support t.csv --query t.csv", "Its columns: x, y"),
        ("nearest --support t.csv --query many --set family.label=y", "a table with the columns x"),
        ("nearest --support many --query many --save t.csv", "is not a predictor"),
        ("nearest --support many --query many --out t.csv", "a new .csv file"),
        ("t.csv --query many", "is not a predictor"),
        ("protonet --support many --query many", "learner.backbone=identity or a pretrained one"),
    ],
)
def test_command_explains_invalid_arguments_and_overwrites_nothing(write_classes, cli, arguments, message):
    write_classes("one", "a", images=2)
    write_classes("many", "abc", images=2)
    Path("empty").mkdir()
    table_text = "x,y\n1,a\n2,b\n"
    Path("t.csv").write_text(table_text)
    assert_usage_error(cli, arguments, message)
    assert Path("t.csv").read_text() == table_text


@pytest.mark.slow
def test_command_rejects_more_classes_than_max_ways(write_classes, cli):
    write_classes("many", "abc")
    options = FAST_OPTIONS | {"learner.max_ways": 2, "learner.backbone": "mlp"}
    ts.train("glyphs", "recurrent", "run", steps=1, ways=2, options=options)
    assert_usage_error(cli, "run --support many --query many", "max_ways=3")


@pytest.mark.slow
def test_command_rejects_run_trained_on_rewards(write_classes, cli):
    write_classes("many", "abc")
    ts.train("bandit", "rl2", "run", steps=1, options=FAST_OPTIONS)
    assert_usage_error(cli, "run --support many --query many", "learns from rewards")
