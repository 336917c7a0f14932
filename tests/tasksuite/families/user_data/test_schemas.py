from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import tasksuite as ts

QUICK = {"train.val_episodes": 2, "train.compile": False}
ROLES = {"task": "patient", "target": "score"}


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_table(text, name="table.csv"):
    Path(name).write_text(text)
    return name


def append_unit(column, unit, factor=1):
    return [f"{value * factor:.4f} {unit}" for value in column]


def test_saved_predictor_parses_queries_with_the_support_schema():
    support = write_table("mass;day;size\n0,5;31/01/2024;small\n1.200,5;15/06/2024;large\n")
    ts.adapt("nearest", support, options={"family.label": "size"}).save("saved")
    answers = ts.load_predictor("saved").predict(write_table("day;note;MASS\n06/07/2024;a;1.250\n"))
    assert answers[0].prediction == "large"
    assert answers.notes == ("Columns that are not used: note.",)


def test_added_support_targets_are_converted_to_the_first_unit():
    predictor = ts.adapt("mean", write_table("x,mass\n1,1 kg\n3,2 kg\n2,3 kg\n"), options={"family.target": "mass"})
    predictor.add(write_table("x,weight\n4,10000 g\n"), target="weight")
    assert predictor.predict(write_table("x\n1\n"))[0].prediction == pytest.approx(4)
    assert "Converted g to kg in column 'weight'." in predictor.notes


def test_targets_in_another_order_are_refused():
    support = write_table("x,a,b\n1,5,20\n2,3,90\n3,4,10\n")
    predictor = ts.adapt("mean", support, options={"family.target": "a,b"})
    with pytest.raises(ts.UsageError, match="in the order a,b"):
        predictor.add(support, target="b,a")


@pytest.mark.slow
def test_test_table_in_other_units_gives_the_same_score(patients):
    patients.assign(dose=append_unit(patients.dose, "g"), score=append_unit(patients.score, "m")).to_csv("first.csv")
    later = patients.assign(dose=append_unit(patients.dose, "mg", 1000), score=append_unit(patients.score, "cm", 100))
    later.assign(extra=1).to_csv("later.csv")
    ts.train(ts.family("first.csv", **ROLES), "ridge", "run", steps=1, options=QUICK)
    results = ts.evaluate("run", "later.csv", episodes=10)
    assert results[0].mean == pytest.approx(ts.evaluate("run", episodes=10)[0].mean, rel=1e-4)
    assert "Converted cm to m in column 'score'" in str(results)
    assert "not used: extra" in str(results)


@pytest.mark.slow
def test_ambiguous_targets_and_times_of_a_test_table_use_the_run_schema(patients):
    visits = patients.assign(score=patients.score.round() + 1000, day=np.arange(720) % 12 + 1)
    first = visits.assign(score=[f"{value:,.0f},0".replace(",", ".", 1) for value in visits.score])
    first.assign(day=[f"{day + 12}/01/2024" for day in visits.day]).to_csv("first.csv", sep=";", decimal=",")
    later = first.assign(score=first.score.str.removesuffix(",0"), day=[f"{day}/02/2024" for day in visits.day])
    later.to_csv("later.csv", sep=";", decimal=",")
    run = ts.train(ts.family("first.csv", time="day", **ROLES), "ridge", steps=1, options=QUICK)
    assert ts.evaluate(run, "later.csv", episodes=10)[0].mean == pytest.approx(ts.evaluate(run, episodes=10)[0].mean)


@pytest.fixture
def array_run():
    inputs = np.random.default_rng(0).normal(size=(400, 2)) * [1, 10]
    frame = pd.DataFrame({"weight": inputs[:, 0], "dose": inputs[:, 1], "patient": np.arange(400) % 20})
    frame["score"] = inputs[:, 0] * frame.patient + inputs[:, 1]
    family = ts.family(inputs, task=frame.patient, target=frame.score)
    return ts.train(family, "ridge", steps=1, options=QUICK), frame


def test_columns_match_by_name_after_training_on_arrays(array_run):
    run, frame = array_run
    ts.adapt(run, frame[:20].drop(columns="patient"), options={"family.target": "score"}).save("saved")
    predictor = ts.load_predictor("saved")
    expected = predictor.predict(np.array([[1.5, -7]]))[0].prediction
    assert predictor.predict(write_table("id,dose,weight\n9,-7,1.5\n"))[0].prediction == pytest.approx(expected)
    with pytest.raises(ts.UsageError, match="no column 'weight'"):
        predictor.predict(write_table("dose,height\n-7,1.5\n"))


def test_test_table_is_not_rescaled_after_training_on_arrays(array_run):
    run, frame = array_run
    results = ts.evaluate(run, ts.family(frame, **ROLES), episodes=10)
    assert results[0].mean == pytest.approx(ts.evaluate(run, episodes=10)[0].mean, rel=1e-4)
    assert "in order: weight, dose" in str(results)


def test_run_without_a_schema_derives_column_types_from_its_scaling():
    support = pd.DataFrame({"share": ["5%", "90%"], "level": [5, 90], "day": ["2024-01-15", "2024-07-15"]})
    predictor = ts.adapt("protonet", (support, ["low", "high"]), options={"learner.backbone": "identity"})
    query = pd.DataFrame({"share": ["85%"], "level": ["85%"], "day": [45500]})
    expected = predictor.embed_inputs(query)
    predictor._table_schema = None
    torch.testing.assert_close(predictor.embed_inputs(query), expected)


def test_marker_that_was_a_task_in_the_support_is_one_in_a_single_query():
    support = write_table("region,x,y\nEU,1,10\nEU,2,10\nNA,1,50\nNA,2,50\n")
    predictor = ts.adapt("mean", support, options={"family.task": "region", "family.target": "y"})
    assert predictor.predict(write_table("region,x\nNA,1\n"))[0].prediction == pytest.approx(50)


def test_categorical_label_column_is_literal():
    support = write_table("x,gene\n1,AA\n2,Aa\n3,aa\n4,N/A\n")
    options = {"family.label": "gene", "family.categorical": "gene"}
    assert ts.adapt("nearest", support, options=options).classes == ["AA", "Aa", "N/A", "aa"]


def test_class_attributes_match_by_name():
    attributes = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 2)), columns=["legs", "fur"])
    attributes.rename_axis("class").to_csv("classes.csv")
    attributes[["fur", "legs"]].rename_axis("class").to_csv("reordered.csv")
    inputs = np.random.default_rng(1).normal(size=(400, 3))
    family = ts.family(inputs, label=np.arange(400) % 20, descriptions="classes.csv")
    run = ts.train(family, "zero-shot", steps=1, options=QUICK)
    expected = ts.predict(run, None, inputs[:1], classes="classes.csv")[0].probabilities
    assert ts.predict(run, None, inputs[:1], classes="reordered.csv")[0].probabilities == pytest.approx(expected)
    with pytest.raises(ts.UsageError, match="columns in the order"):
        ts.evaluate(run, options={"family.descriptions": "reordered.csv"}, episodes=2)


@pytest.mark.parametrize(("humidity", "has_warning"), [(0.85, True), (8500, True), (85, False)])
def test_plain_numbers_on_another_scale_are_reported(humidity, has_warning):
    support = pd.DataFrame({"humidity": [5, 10, 80, 90], "risk": ["low", "low", "high", "high"]})
    answers = ts.predict("nearest", support, pd.DataFrame({"humidity": [humidity]}), options={"family.label": "risk"})
    assert ("far from the fitted" in str(answers)) == has_warning


def test_query_from_uses_the_support_table_schema():
    masses = np.arange(60) % 6 * 10 + np.random.default_rng(0).uniform(size=60)
    frame = pd.DataFrame({"kind": [f"kind {index % 6}" for index in range(60)]})
    frame.assign(mass=append_unit(masses, "kg")).to_csv("support.csv")
    frame.assign(mass=append_unit(masses + 0.01, "g", 1000)).to_csv("queries.csv")
    family = ts.family("support.csv", label="kind", query_from="queries.csv", ways=2)
    assert ts.evaluate("nearest", family, split="all", episodes=10)[0].mean == 1
