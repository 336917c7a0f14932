"""Adapting, extending, saving and loading a predictor."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import tasksuite as ts

FAST_OPTIONS = {"train.val_episodes": 4, "train.compile": False}


@pytest.mark.slow
def test_saved_predictor_works_in_new_process_without_run_or_data(write_classes, tmp_path):
    training_directory = write_classes()
    options = FAST_OPTIONS | {"family.image_size": 20}
    run = ts.train(training_directory, "protonet", tmp_path / "run", steps=2, options=options)
    support = write_classes("support", ["chat noir", "héron", "=owl"], images=2, size=(50, 30))
    query = write_classes("query", ["héron", "yak"], images=1, size=(9, 9))
    predictor = ts.adapt(run, support)
    (expected,) = predictor.predict(query / "héron/0.png")
    assert set(expected.probabilities) == {"chat noir", "héron", "=owl"}
    assert sum(expected.probabilities.values()) == pytest.approx(1)
    predictor.save(tmp_path / "birds")
    for directory in (training_directory, run.path, support):
        shutil.rmtree(directory)

    command = [sys.executable, "-m", "tasksuite", "predict", "birds", "--query", "query/héron/0.png", "--json"]
    (row,) = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert row == {
        "input": "query/héron/0.png",
        "prediction": "héron",
        "probabilities": pytest.approx(expected.probabilities),
    }
    extended = ts.load_predictor(tmp_path / "birds").add({"yak": [Image.open(query / "yak/0.png")]})
    assert [answer.prediction for answer in extended.predict(query)] == ["héron", "yak"]


@pytest.mark.slow
@pytest.mark.parametrize("learner", ["protonet", "maml", "transformer", "ridge"])
def test_answers_match_episode_whether_support_is_added_at_once_or_in_parts(learner):
    options = FAST_OPTIONS | {"learner.backbone": "mlp", "train.pool": 3, "train.tasks": 1}
    run = ts.train("glyphs", learner, steps=1, ways=3, options=options)
    episode = run.family.with_size(3, 2).episodes("test", [0])
    expected = ts.play(run.learner, episode, torch.zeros(1, dtype=torch.int64)).predictions[0].logits[0].softmax(-1)
    x = episode.support.x[0]
    y = episode.support.y[0]
    for predictor in (ts.adapt(run, (x, y)), ts.adapt(run, (x[:1], y[:1])).add(x[1:], label=y[1:])):
        answers = predictor.predict(episode.query.x[0])
        probabilities = [[answer.probabilities[name] for name in "012"] for answer in answers]
        np.testing.assert_allclose(probabilities, expected.detach(), atol=1e-4)


def test_dark_on_light_images_are_inverted_for_handwriting_run():
    run = ts.train("glyphs", "protonet", steps=1, options=FAST_OPTIONS | {"learner.backbone": "mlp"})
    support, query, _ = run.family.episodes("test", [0])
    inverted_pixels = (255 - 255 * query.x[0, :, 0]).round().byte().numpy()
    images = [Image.fromarray(pixels).convert("RGB") for pixels in inverted_pixels]
    predictor = ts.adapt(run, (support.x[0], support.y[0]))
    expected = [pytest.approx(answer.probabilities) for answer in predictor.predict(query.x[0])]
    assert [answer.probabilities for answer in predictor.predict(images)] == expected


@pytest.mark.slow
def test_each_task_is_answered_from_its_rows_in_target_units(patients, cli):
    patients.to_csv("visits.csv", index=False)
    status, _, _ = cli(
        "train visits.csv ridge --out run --steps 200 --set family.task=patient --set family.target=score"
    )
    assert status == 0
    Path("visits.csv").unlink()
    support = patients[:48][::2]
    queries = patients[:48][1::2]
    support.to_csv("support.csv", index=False)
    queries[["ward", "patient", "dose"]].to_excel("query.xlsx", index=False)
    _, output, _ = cli("predict run --support support.csv --query query.xlsx --json")
    answers = pd.DataFrame(json.loads(output))
    assert list(answers) == ["input", "prediction", "spread"]
    assert answers.input[0] == "query.xlsx, row 2"
    errors = answers.prediction - queries.score.to_numpy()
    assert errors.abs().max() < 25
    assert 0.4 < (errors / answers.spread).std() < 2

    # The first patient's rows alone give the same answers.
    single_task_predictor = ts.adapt("run", support[:12].drop(columns="patient"))
    assert "taken as one task" in single_task_predictor.notes[0]
    predictions = [answer.prediction for answer in single_task_predictor.predict(queries[:12])]
    assert predictions == pytest.approx(answers.prediction[:12].tolist(), rel=1e-5)


@pytest.fixture
def patient_run(patients, tmp_path):
    patients.to_csv(tmp_path / "visits.csv", index=False)
    options = FAST_OPTIONS | {"family.task": "patient", "family.target": "score"}
    return ts.train(tmp_path / "visits.csv", "ridge", tmp_path / "run", steps=1, options=options)


@pytest.fixture
def patient_predictor(patient_run, patients, tmp_path):
    """A predictor of the first two patients, loaded from the file `saved`."""
    ts.adapt(patient_run.path, patients[:48:2]).save(tmp_path / "saved")
    return ts.load_predictor(tmp_path / "saved")


def test_saved_predictor_omits_names_of_training_tasks(patient_run, patient_predictor, tmp_path):
    assert b"p17" in (patient_run.path / "run.json").read_bytes()
    assert b'\\"p17' not in (tmp_path / "saved").read_bytes()


def test_queries_without_known_task_are_rejected(patient_predictor, patients):
    with pytest.raises(ts.UsageError, match="needs the column 'patient'"):
        patient_predictor.predict(patients[1:48:2].drop(columns="patient"))
    with pytest.raises(ts.UsageError, match="'p2', which has no examples"):
        patient_predictor.predict(patients[60:61])


def test_queries_of_several_tasks_are_rejected_if_support_names_none(patient_run, patients):
    predictor = ts.adapt(patient_run, patients[:24:2].drop(columns="patient"))
    with pytest.raises(ts.UsageError, match="several tasks"):
        predictor.predict(patients[1:48:2])


def test_misspelled_role_column_is_rejected(patient_run, patients):
    with pytest.raises(ts.UsageError, match="patinet"):
        ts.adapt(patient_run, patients[:48:2], options={"family.task": "patinet"})


def test_empty_query_row_is_rejected(patient_predictor, patients):
    with pytest.raises(ts.UsageError, match="1 rows of the queries are empty"):
        patient_predictor.predict(patients[1:48:2].reindex([1, -1, 3]))


def test_unknown_category_in_queries_has_a_note(patient_predictor, patients):
    assert "such as 'c'" in str(patient_predictor.predict(patients[1:48:2].assign(ward="C")))


def test_failed_add_leaves_predictor_unchanged(write_classes):
    predictor = ts.adapt("nearest", write_classes("many", "abc"))
    new_examples = write_classes("one", "a")
    (new_examples / "a/3.png").write_text("damaged")
    with pytest.raises(ts.UsageError, match=r"3\.png is damaged"):
        predictor.add(new_examples)
    assert repr(predictor) == "Predictor(nearest, 24 examples of 3 classes)"


def test_text_given_as_path_suggests_a_list(write_classes):
    predictor = ts.adapt("nearest", write_classes("many", "abc"))
    with pytest.raises(ts.UsageError, match="in a list"):
        predictor.predict("about a cat " * 50)
