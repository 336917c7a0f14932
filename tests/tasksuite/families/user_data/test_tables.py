"""Families of a user's tables and of arrays in memory."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset
from torchvision.datasets import ImageFolder

import tasksuite as ts
from tasksuite import spaces

REGRESSION = {"task": "patient", "target": "score"}
TRAIN_OPTIONS = {"train.val_episodes": 4, "train.compile": False}


@pytest.fixture
def plants():
    rng = np.random.default_rng(0)
    species = np.repeat(np.arange(20), 12)
    sizes = rng.normal(size=(20, 3))[species] * 5 + rng.normal(size=(240, 3)) * 0.3
    frame = pd.DataFrame(sizes.round(4), columns=["petal", "sepal", "stem"])
    return frame.assign(soil=rng.choice(["clay", "sand"], 240), species=[f"Plant {index}" for index in species])


def read_all_items(family):
    pool = family.pool("all")
    return pool.take(torch.arange(len(pool.items)))


def test_every_format_and_spelling_gives_the_same_items_and_splits(plants, tmp_path):
    plants.loc[3, "petal"] = plants.loc[5, "soil"] = None
    plants.to_csv(tmp_path / "a.csv")
    plants.to_csv(tmp_path / "a.tsv", sep="\t", index=False, na_rep="NA")
    plants.to_parquet(tmp_path / "a.parquet")
    plants.to_excel(tmp_path / "a.XLSX", engine="openpyxl", startrow=2)
    respelled = plants.rename(columns=str.upper).iloc[:, ::-1].copy()
    respelled.loc[::7, "SPECIES"] = respelled.SPECIES.str.lower()
    respelled.loc[::5, "SOIL"] = respelled.SOIL.str.title()
    (tmp_path / "b.csv").write_text("My plants\n\n" + respelled.to_csv(sep=";", decimal=",", index=False) + "\n\n")
    expected = ts.family(plants, label="species")
    families = [ts.family(path, label="species") for path in tmp_path.iterdir()]
    assert len(families) == 5
    for family in families:
        assert torch.equal(read_all_items(family), read_all_items(expected))
        assert json.dumps(family.metadata.splits) == json.dumps(expected.metadata.splits)


def test_scaling_and_categories_are_fitted_on_training_tasks_only(patients):
    family = ts.family(patients, **REGRESSION)
    training = patients.patient.isin(family.metadata.splits["train"])
    altered = patients.copy()
    altered.loc[~training, ["dose", "score"]] *= 100
    altered.loc[~training, "ward"] = "new"
    altered.loc[altered.index[~training][0], "dose"] = None
    other = ts.family(altered, **REGRESSION)
    assert (other.metadata.inputs, other.metadata.scaling) == (family.metadata.inputs, family.metadata.scaling)
    pool = other.pool("train")
    values = torch.cat([pool.items[:, :1], pool.tags["values"]], 1)
    assert values.mean(0).abs().max() < 1e-5
    assert values.std(0).tolist() == pytest.approx([1, 1], abs=0.01)
    assert read_all_items(other).isfinite().all()
    assert not other.pool("test").items[:, 1:].any()


def test_missing_number_is_imputed_with_the_mean_and_flagged():
    frame = pd.DataFrame({"x": [1, 3, None, 2], "kind": ["u", None, "v", "u"], "y": "a"})
    root = 1.5**0.5
    expected = [[0, 1, 0, -root, 0], [1, 0, 0, root, 0], [0, 0, 1, 0, 1], [0, 1, 0, 0, 0]]
    torch.testing.assert_close(read_all_items(ts.family(frame, label="y")), torch.tensor(expected))
    assert ts.family(frame, label="y", categorical="x", ignore="kind").spec.inputs.shape == (4,)


def test_metrics_are_in_the_units_of_the_target(patients):
    # The expected squared error of the mean of 5 samples is 1.2 times their variance.
    mse, nll = ts.evaluate("mean", ts.family(patients, **REGRESSION), split="all", episodes=4000)
    assert mse.mean == pytest.approx(1.2 * patients.groupby("patient").score.var().mean(), abs=2 * mse.ci95_episodes)
    scaled_family = ts.family(patients.assign(score=patients.score / 10), **REGRESSION)
    scaled_mse, scaled_nll = ts.evaluate("mean", scaled_family, split="all", episodes=4000)
    assert (scaled_mse.mean, scaled_nll.mean) == pytest.approx((mse.mean / 100, nll.mean - np.log(10)), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ridge", "maml", "transformer"])
def test_regression_on_a_csv_outperforms_the_support_mean(name, patients, cli):
    patients.to_csv("visits.csv", index=False)
    roles = "--set family.task=patient --set family.target=score"
    recipe = "--steps 150 --set train.compile=false --set train.lr=0.01"
    assert cli(f"train visits.csv {name} --out run {recipe} {roles}")[0] == 0
    trained = json.loads(cli("eval run --json")[1])[0]
    baseline = json.loads(cli(f"eval mean --family visits.csv {roles} --json")[1])[0]
    assert trained["fingerprint"] == baseline["fingerprint"]
    assert (trained["ways"], trained["shots"]) == (None, 5)
    assert trained["mean"] < baseline["mean"]


@pytest.mark.slow
def test_unpickled_table_families_pass_the_checks_and_plot(plants, patients, tmp_path):
    texts = plants.assign(note=[f"$a^{{{index}}} plant of {soil}" for index, soil in enumerate(plants.soil)])
    for family in (
        ts.family(plants, label="species"),
        ts.family(patients, **REGRESSION),
        ts.family(texts, label="species", text="note"),
    ):
        assert ts.check_family(pickle.loads(pickle.dumps(family)))
        ts.show(family, tmp_path / "a.png")


@pytest.mark.slow
def test_new_table_inherits_the_roles_and_splits_of_the_run(patients, tmp_path):
    run = ts.train(ts.family(patients, **REGRESSION, fold=1), "ridge", tmp_path / "run", steps=2, options=TRAIN_OPTIONS)
    expected = ts.evaluate(run, episodes=20)[0]
    patients[["score", "ward", "dose", "patient"]].assign(extra=1).to_csv(tmp_path / "again.csv")
    assert ts.evaluate(tmp_path / "run", tmp_path / "again.csv", episodes=20)[0].mean == pytest.approx(expected.mean)
    with pytest.raises(ts.UsageError, match="would be too high"):
        ts.evaluate(run, options={"family.fold": 3})
    with pytest.raises(ts.UsageError, match="takes 'dose' as an input"):
        ts.evaluate(run, options={"family.ignore": "dose"})
    others = patients.assign(score=patients.score + 1)
    assert "count as others" in str(ts.evaluate(run, others, split="all", episodes=2))
    with pytest.raises(ts.UsageError, match="were in memory"):
        ts.evaluate(tmp_path / "run")
    with pytest.raises(ts.UsageError, match="dose"):
        ts.evaluate(run, patients.drop(columns="dose"))


@pytest.mark.slow
def test_text_classifies_with_no_download():
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice([*"abcdéfgh"], 6)) for _ in range(80)]
    texts = [f"{words[index % 20]} {rng.choice(words[20:])} {index}" for index in range(200)]
    family = ts.family(texts, label=np.arange(200) % 20)
    assert ts.evaluate("protonet", family, shots=3, episodes=30, options={"learner.backbone": "ngrams"})[0].mean > 0.95
    assert ts.evaluate(ts.train(family, "protonet", steps=3, options=TRAIN_OPTIONS), shots=3, episodes=30)[0].mean > 0.9
    assert ts.check_learner("protonet", [family])
    assert spaces.decode_texts(read_all_items(family))[0] == texts[0]


def test_labels_within_tasks_follow_a_partition_column(plants):
    frame = plants.assign(farm=np.arange(240) // 60, part=np.repeat(["Train", "train", "dev", "TEST"], 60))
    family = ts.family(frame, label="species", task="farm", partition="part", ways=3)
    assert family.metadata.splits == {
        "train": ["0", "1"],
        "val": ["2"],
        "test": ["3"],
    }
    assert family.spec.inputs.shape == (5,)
    pool = family.pool("train")
    farms = pool.groups[pool.get_class_indices(family.sample_indexed_episodes("train", range(20)).query.x)]
    assert (farms == farms[:, :1]).all()
    assert set(farms[:, 0].tolist()) == {0, 1}


def test_file_column_gives_the_same_items_as_the_directory(write_classes, tmp_path):
    root = write_classes(images=2)
    rows = [f"{file.relative_to(tmp_path)},{file.parent.name}" for file in sorted(root.glob("*/*.png"))]
    (tmp_path / "list.csv").write_text("\n".join(["file,kind", *rows]))
    assert torch.equal(
        read_all_items(ts.family(tmp_path / "list.csv", file="file", label="kind")), read_all_items(ts.family(root))
    )
    (root / "class 0/1.png").unlink()
    with pytest.raises(ts.UsageError, match=r"list\.csv, line 3: there is no image"):
        read_all_items(ts.family(tmp_path / "list.csv", file="file", label="kind"))


def test_invalid_table_or_role_is_refused(plants, patients, tmp_path):
    plants.astype(str).replace({str(plants.sepal[10]): "4..2"}).to_csv(tmp_path / "typo.csv", index=False)
    prose = plants.assign(note=[f"this is plant number {index}" for index in range(240)])
    cases = [
        (tmp_path / "typo.csv", {"label": "species"}, r"typo\.csv, line 12: '4\.\.2' in column 'sepal'"),
        (plants, {"label": "specie"}, "petal.*sepal.*soil.*species"),
        (plants, {}, r"Set family\.label.*Its columns: petal"),
        (patients, {"target": "score"}, r"family\.task and family\.target"),
        (patients, REGRESSION | {"ways": 3}, "take no ways"),
        (patients, REGRESSION | {"shots": 30}, "30 shots and 5 queries need a task of 35 items"),
        (patients.assign(copy=patients.score), REGRESSION, "'copy' of the data frame leaks the target"),
        (plants.assign(code=np.arange(240) // 12), {"label": "species"}, "'code' .* leaks the target"),
        (plants.assign(wet=plants.soil == "clay"), {"label": "soil", "task": "species"}, "'wet' .* leaks the target"),
        (prose, {"label": "species"}, "'note' .* is free text"),
        (plants, {"label": "species", "image_size": 8}, "image_size has no effect: it is for images"),
        (plants, {"label": "species", "target": "stem"}, "Give one of them"),
    ]
    for data, options, message in cases:
        with pytest.raises(ts.UsageError, match=message):
            ts.evaluate("random", ts.family(data, **options))


def test_unlabelled_rows_are_dropped_with_a_warning(plants):
    plants.loc[[4, 9], "species"] = None, "N/A"
    plants.loc[plants.species == "Plant 3", "species"] = "None"
    family = ts.family(plants, label="species")
    assert len(read_all_items(family)) == 238
    assert "None" in family.pool("all").names
    assert "2 rows" in family.notes("test")[0]


@pytest.mark.slow
def test_arrays_tensors_and_datasets_give_the_same_items_as_the_directory(write_classes, tmp_path):
    root = write_classes(images=2)
    dataset = ImageFolder(root)
    x = np.stack([np.asarray(image) for image, _ in dataset])
    y = [dataset.classes[index] for index in dataset.targets]
    np.save(tmp_path / "x.npy", x)
    tensor = torch.from_numpy(x).permute(0, 3, 1, 2) / 255
    sources = [
        (x, y),
        (np.load(tmp_path / "x.npy", mmap_mode="r"), np.array(y)),
        (tensor, pd.Series(y, index=range(36, 0, -1))),
        dataset,
        Subset(dataset, range(36)),
        list(zip(tensor, y, strict=True)),
        [{"image": Image.fromarray(pixels), "label": name} for pixels, name in zip(x, y, strict=True)],
        {name: sorted((root / name).iterdir()) for name in dataset.classes},
    ]
    expected = ts.family(root)
    for family in [*map(ts.family, sources), ts.family(x, label=y)]:
        torch.testing.assert_close(read_all_items(family), read_all_items(expected))
        assert family.metadata.splits == expected.metadata.splits
        assert family.spec == expected.spec


@pytest.mark.slow
def test_vectors_tokens_and_values_in_memory_train():
    rng = np.random.default_rng(0)
    task = np.arange(600) // 20
    x = rng.normal(size=(600, 3))
    families = [
        ts.family(TensorDataset(torch.tensor(x), torch.tensor(task))),
        ts.family(rng.integers(7, size=(600, 9)), label=task, vocabulary=7),
        ts.family(x, task=task, target=x[:, :2] * task[:, None]),
        ts.family((x[:, 0], x[:, 1] + task), task=task),
    ]
    shapes = [(family.spec.inputs.shape, family.spec.targets.shape) for family in families]
    assert shapes == [((3,), ()), ((9,), ()), ((3,), (2,)), ((1,), (1,))]
    for family in families:
        assert ts.evaluate(ts.train(family, "maml", steps=2, options=TRAIN_OPTIONS), episodes=2)


def test_invalid_arrays_are_refused():
    task = np.arange(600) // 20
    x = np.random.default_rng(0).normal(size=(600, 3))
    x[17, 1] = np.nan
    for data, options, message in (
        (x, {"label": task}, "item 17 is not all finite"),
        (x, {"label": task[1:]}, r"600 inputs, but the label has the shape \[599\]"),
        (x, {"label": x[:, 0]}, "fractions"),
        (x[:, :1], {}, "Nothing says what to predict"),
    ):
        with pytest.raises(ts.UsageError, match=message):
            ts.evaluate("random", ts.family(data, **options))


@pytest.mark.slow
def test_study_runs_on_a_table_with_a_wrapper(plants, tmp_path):
    plants.to_csv(tmp_path / "plants.csv", index=False)
    options = {"family.label": "species", "learner.backbone": "identity"}
    outcome = ts.compare(
        tmp_path / "plants.csv",
        "ridge,protonet,maml,recurrent",
        tmp_path / "study",
        split="all",
        episodes=20,
        steps=1,
        options=options,
        test_sweep={"family.label_noise": [0.8]},
        workers=1,
    )
    scores = {
        (row.learner, bool(row.condition)): row.mean
        for row in outcome.results.only("accuracy")
        if "steps" not in row.condition
    }
    assert not outcome.failures
    assert [entry.learner for entry in outcome.skipped] == ["recurrent"] * len(outcome.skipped)
    assert scores["ridge", False] > 0.5
    assert scores["protonet", False] > 0.6
    assert scores["protonet", True] < 0.4


def test_frozen_episodes_store_the_target_scaling(patients, tmp_path):
    ts.freeze(ts.family(patients, **REGRESSION), tmp_path / "a.npz", episodes=3)
    frozen = np.load(tmp_path / "a.npz")
    metadata = json.loads(str(frozen["about"]))
    targets = frozen["query_y"].reshape(-1, 1) * metadata["target_scale"] + metadata["target_mean"]
    assert np.abs(targets - patients.score.to_numpy()).min(1).max() < 1e-3


@pytest.mark.slow
def test_mixture_run_predicts_after_its_table_is_deleted(patients, tmp_path):
    path = tmp_path / "visits.csv"
    patients.to_csv(path, index=False)
    options = TRAIN_OPTIONS | {"family.task": "patient", "family.target": "score"}
    ts.train(f"line+{path}", "transformer", tmp_path / "run", steps=2, options=options)
    assert {row.family for row in ts.evaluate(tmp_path / "run", episodes=2)} == {"line", "visits.csv"}
    path.unlink()
    assert 500 < ts.predict(tmp_path / "run", patients[:5], patients[5:6])[0].prediction < 1500


@pytest.mark.slow
def test_new_family_of_an_extended_table_uses_the_training_scaling(patients, tmp_path):
    path = tmp_path / "visits.csv"
    patients.to_csv(path, index=False)
    run = ts.train(ts.family(path, **REGRESSION), "ridge", steps=2, options=TRAIN_OPTIONS)
    before = ts.evaluate(run, episodes=20)[0]
    more = patients[patients.patient.isin(run.family.metadata.splits["train"])].assign(dose=50.0)
    pd.concat([patients, more]).to_csv(path, index=False)
    after = ts.evaluate(run, ts.family(path, **REGRESSION), episodes=20)[0]
    assert (after.fingerprint, after.mean) == (before.fingerprint, before.mean)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plants.csv.zip", "plants.csv.gz", "plants.jsonl", "plants.parquet"])
def test_compressed_and_partitioned_files_give_the_same_items(plants, tmp_path, name):
    path = tmp_path / name
    if ".csv" in name:
        plants.to_csv(path, index=False)
    elif ".jsonl" in name:
        plants.to_json(path, orient="records", lines=True)
    else:
        path.mkdir()
        plants[:100].to_parquet(path / "0.parquet", index=False)
        plants[100:].to_parquet(path / "1.parquet", index=False)
    assert torch.equal(
        read_all_items(ts.family(path, label="species")), read_all_items(ts.family(plants, label="species"))
    )
