"""Refusal to evaluate a run on its own training examples under other names."""

import shutil
from dataclasses import dataclass
from itertools import product
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import tasksuite as ts

FAST_OPTIONS = {"train.val_episodes": 2, "train.compile": False}


def train_run(family):
    return ts.train(family, "protonet", steps=1, options=FAST_OPTIONS)


def export_images(root, destination):
    """Save each class again under another name and in another format."""
    for class_index, directory in enumerate(sorted(root.iterdir())):
        (destination / f"group{class_index}").mkdir(parents=True)
        for file in directory.iterdir():
            Image.open(file).save(destination / f"group{class_index}/{file.stem}.bmp")
    return destination


@pytest.mark.slow
def test_renamed_image_classes_are_refused(write_classes, tmp_path):
    run = train_run(write_classes())
    with pytest.raises(ts.UsageError, match="have examples that were in this run's train split"):
        ts.evaluate(run, export_images(tmp_path / "album", tmp_path / "copy"), split="all")


@pytest.mark.slow
def test_one_shared_image_gives_a_warning(write_classes, tmp_path):
    run = train_run(write_classes())
    other = write_classes("other", [f"kind {index}" for index in range(6)])
    Image.open(tmp_path / "album" / run.family.pool("train").names[0] / "0.png").save(other / "kind 0/copy.png")
    assert "At least 1 examples of the all split" in str(ts.evaluate(run, other, split="all", episodes=2))


def test_renamed_table_classes_are_refused():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 2)), columns=["a", "b"]).assign(
        y=np.arange(400) % 20
    )
    run = train_run(ts.family(table, label="y"))
    assert ts.evaluate(run, ts.family(table.assign(a=-table.a, y=table.y + 50), label="y"), split="all", episodes=2)
    with pytest.raises(ts.UsageError, match="would be too high"):
        ts.evaluate(run, ts.family(table.assign(y=table.y + 50), label="y"), split="all")


def test_query_source_with_reencoded_images_is_refused(write_classes, tmp_path):
    with pytest.raises(ts.UsageError, match="144 queries could be in their own support"):
        ts.family(write_classes(), query_from=str(export_images(tmp_path / "album", tmp_path / "copy")))


def extract_alphabet(omniglot_directory, archive_name, alphabet, destination):
    with ZipFile(omniglot_directory / archive_name) as archive:
        for name in archive.namelist():
            if f"/{alphabet}/" in f"/{name}" and name.endswith(".png"):
                path = destination.joinpath(*name.split("/")[-2:])
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(archive.read(name))
    return destination


@pytest.mark.slow
def test_omniglot_run_accepts_only_unseen_alphabets_by_path(omniglot_directory, tmp_path):
    run = train_run("omniglot")
    unseen = extract_alphabet(omniglot_directory, "images_evaluation.zip", "Tengwar", tmp_path / "unseen")
    assert "also in the run's data" not in str(ts.evaluate(run, unseen, split="all", episodes=2))
    seen = extract_alphabet(omniglot_directory, "images_background.zip", "Latin", tmp_path / "seen")
    with pytest.raises(ts.UsageError, match=r"26 classes .* were in this run's train split"):
        ts.evaluate(run, seen, split="all")


@pytest.mark.slow
def test_run_on_omniglot_files_is_refused_on_the_built_in_family(omniglot_directory, tmp_path):
    directory = extract_alphabet(omniglot_directory, "images_evaluation.zip", "Tengwar", tmp_path / "files")
    with pytest.raises(ts.UsageError, match="were in this run's train split"):
        ts.evaluate(train_run(ts.family(directory, image_size=32)), "omniglot")


def test_class_from_another_partition_of_the_same_dataset_is_refused():
    def create_family(names_by_split):
        @dataclass(frozen=True)
        class Letters(ts.PoolFamily):
            spec = ts.Spec(ts.family("line").spec.inputs, ts.family("glyphs").spec.targets)
            dataset_id = "letters"

            def pool(self, split):
                return ts.Pool(torch.arange(30.0)[:, None], torch.full((5,), 6), list(names_by_split[split]))

        return Letters()

    run = ts.train(create_family({"train": "abcde", "val": "fghij", "test": "klmno"}), "protonet", steps=1)
    with pytest.raises(ts.UsageError, match="1 classes of that test split, such as 'a'"):
        ts.evaluate(run, create_family({"test": "aklmn"}))


@pytest.mark.slow
def test_classes_with_equal_generic_names_are_refused_only_if_their_images_match(tmp_path):
    rng = np.random.default_rng(0)
    for root, splits in {"all": ["train", "val"], "other": ["test"]}.items():
        for split, letter, item_index in product(splits, "abcde", range(6)):
            directory = tmp_path / root / split / (f"{letter}v" if split == "val" else letter)
            directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).save(directory / f"{item_index}.png")
    shutil.copytree(tmp_path / "all/train", tmp_path / "copy/test")
    run = train_run(str(tmp_path / "all"))
    assert ts.evaluate(run, str(tmp_path / "other"), episodes=2)
    with pytest.raises(ts.UsageError, match="5 classes of that test split"):
        ts.evaluate(run, ts.family(str(tmp_path / "copy"), image_size=48))


def create_named_classes(names, seed):
    inputs = np.random.default_rng(seed).normal(size=(10 * len(names), 2)).astype("float32")
    return ts.family({name: inputs[index :: len(names)] for index, name in enumerate(names)}, ways=2)


def test_classes_whose_names_differ_only_in_case_are_distinct():
    names = [variant for letter in "abcdefghij" for variant in (f"{letter}x", f"{letter}X", f"{letter}X".upper())]
    assert ts.evaluate(train_run(create_named_classes(names, seed=0)), episodes=2)


def test_class_whose_name_is_respelled_in_another_dataset_is_refused():
    names = [f"{letter}x" for letter in "abcdefghijklmnopqrst"]
    run = train_run(create_named_classes(names, seed=0))
    with pytest.raises(ts.UsageError, match="were in this run's train split"):
        ts.evaluate(run, create_named_classes([name.upper() for name in names], seed=1), split="all")
