"""Families of a user's image directories and zips."""

import json
import os
import random
import shutil
import unicodedata
from zipfile import ZipFile

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision.datasets import ImageFolder

import tasksuite as ts
from tasksuite.readers.splitting import SPLITS
from tasksuite.sampling import embedding_cache

TRAIN_OPTIONS = {"train.val_episodes": 2, "train.compile": False, "learner.backbone": "conv4-thin"}


def read_splits(family):
    pools = {split: family.pool(split) for split in family.splits}
    return {split: (pool.names, pool.take(torch.arange(len(pool.items))).tolist()) for split, pool in pools.items()}


@pytest.fixture
def decoded_images(monkeypatch):
    """The images that Pillow has decoded, by id."""
    images = {}
    load = ImageFile.ImageFile.load
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: load(images.setdefault(id(image), image)))
    return images


@pytest.mark.slow
def test_directory_works_with_check_train_eval_and_show(write_classes, cli):
    root = write_classes()
    assert ts.check_family(root)
    assert cli(f"train {root} protonet --out run --steps 3 --set train.val_episodes=2")[0] == 0
    assert json.loads(cli("eval run --episodes 20 --json")[1])[0]["mean"] > 0.8
    assert cli(f"show {root} --out episode.png")[0] == 0


@pytest.mark.slow
def test_run_keeps_its_splits_when_classes_are_added_or_the_directory_moves(write_classes, tmp_path):
    root = write_classes(names=[f"class {number}" for number in range(15)])
    stored_splits = ts.train(root, "protonet", tmp_path / "run", steps=1, options=TRAIN_OPTIONS).family.metadata.splits
    write_classes(names=[f"new {number}" for number in range(40)])
    refitted_splits = ts.family(root).metadata.splits
    assert {*stored_splits["test"], *stored_splits["val"]} & set(refitted_splits["train"])
    loaded_family = ts.load(tmp_path / "run").family
    assert all(set(stored_splits[split]) < set(loaded_family.pool(split).names) for split in SPLITS)
    with pytest.raises(ts.UsageError, match="holds another run"):
        ts.train(root, "protonet", tmp_path / "run", steps=1, options=TRAIN_OPTIONS)

    expected_fingerprint = ts.evaluate(tmp_path / "run", episodes=5)[0].fingerprint
    root.rename(tmp_path / "moved")
    assert ts.evaluate(tmp_path / "run", tmp_path / "moved", episodes=5)[0].fingerprint == expected_fingerprint
    with pytest.raises(ts.UsageError, match="If the run's data moved"):
        ts.evaluate(tmp_path / "run")


def test_split_all_has_every_class(write_classes):
    root = write_classes()
    assert len(ts.family(root).pool("all").names) == 18
    assert ts.evaluate("nearest", root, split="all", ways=18, episodes=2)


@pytest.mark.slow
def test_run_is_evaluated_only_on_classes_that_it_did_not_train_on(write_classes, tmp_path):
    root = write_classes()
    run = ts.train(root, "protonet", steps=1, options=TRAIN_OPTIONS)
    other_root = write_classes("other", list(map(str, range(18))))
    for directory in list(other_root.iterdir()):  # The same numbered names, with other images.
        directory.rename(other_root / f"class {directory.name}")
    assert "count as others" in str(ts.evaluate(run, other_root, split="all", episodes=2))

    shutil.copytree(root, tmp_path / "copy")
    for family, split, options in (
        (None, "all", {}),
        (tmp_path / "copy", "all", {}),
        (None, "test", {"family.test": run.family.pool("train").names}),
    ):
        with pytest.raises(ts.UsageError, match="so the score would be too high"):
            ts.evaluate(run, family, split=split, options=options)


def test_enclosing_directories_stray_files_accents_and_zip_order_change_no_item(write_classes, tmp_path, write_image):
    names = ["train", "café", *map(str, range(8))]
    plain = write_classes("plain", names, images=2)
    root = tmp_path / "wrapped"
    shutil.copytree(plain, root / "outer/inner")
    (root / "outer/inner/café").rename(root / "outer/inner" / unicodedata.normalize("NFD", "café"))
    write_image(root / "cover.png")
    for name in ("cover.png", ".ipynb_checkpoints/0.png", "3/.ipynb_checkpoints/0.png"):
        write_image(root / "outer/inner" / name)
    for stray in ("__MACOSX/a/b.png", *(f"outer/inner/train/{name}" for name in ("._0.png", "Thumbs.db", "a.heic"))):
        (root / stray).parent.mkdir(parents=True, exist_ok=True)
        (root / stray).write_text("not an image")
    files = list(root.rglob("*"))
    random.Random(0).shuffle(files)
    with ZipFile(tmp_path / "all.ZIP", "w") as archive:
        for file in files:
            archive.write(file, file.relative_to(root))
    (root / "outer/inner/train/loop").symlink_to(root / "outer")
    assert read_splits(ts.family(plain)) == read_splits(ts.family(root)) == read_splits(ts.family(tmp_path / "all.ZIP"))
    assert "1 files that are not images, such as outer/inner/train/a.heic" in ts.family(root).notes("test")[0]


def test_zips_from_macos_and_windows_keep_their_names(tmp_path, write_image):
    with ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(write_image(tmp_path / "x.png"), "cafXX/0.png")
        archive.writestr("thé\\0.png", write_image(tmp_path / "y.png").read_bytes())
    (tmp_path / "a.zip").write_bytes((tmp_path / "a.zip").read_bytes().replace(b"cafXX", "café".encode()))
    assert ts.family(tmp_path / "a.zip").pool("all").names == ["café", "thé"]


def test_split_directories_assign_splits_and_a_cross_split_duplicate_is_dropped(write_classes, tmp_path):
    for split, names in {"train": "yz", "Validation": "b", "test": "ac"}.items():
        write_classes(f"set/outer/{split}", names, images=2)
    shutil.copy(tmp_path / "set/outer/train/z/0.png", tmp_path / "set/outer/test/a/copy.png")
    family = ts.family(tmp_path / "set", ways=2, queries=1)
    sizes = [("".join(pool.names), len(pool.items)) for pool in map(family.pool, SPLITS)]
    assert sizes == [("yz", 4), ("b", 2), ("ac", 4)]
    output = str(ts.evaluate("nearest", family, episodes=2))
    assert "in two splits" in output
    assert "test/a/copy.png" in output
    assert "train/z/0.png" in output


def test_missing_val_directory_is_taken_from_train(write_classes, tmp_path):
    write_classes("data/train", "abcdef", 1)
    write_classes("data/test", "yz", 1)
    splits = ts.family(tmp_path / "data").metadata.splits
    assert splits["test"] == ["y", "z"]
    assert len(splits["val"]) >= 2
    assert sorted(splits["val"] + splits["train"]) == [*"abcdef"]


def test_split_directories_with_the_same_classes_are_pooled(write_classes, tmp_path):
    write_classes("data/train", "abc", 2)
    write_classes("data/test", "abc", 1)
    assert [ts.family(tmp_path / "data").pool(split).sizes.tolist() for split in SPLITS] == [[3]] * 3


def test_name_lists_assign_splits(write_classes, tmp_path):
    root = write_classes(names=["Ant", "Bee", "Cow", "Doe", "Elk"], images=1)
    (tmp_path / "train.txt").write_bytes(b"\xef\xbb\xbfant\r\n\r\nBee \r\n")
    (tmp_path / "val.txt").write_text("Cow")
    splits = ts.family(root, partition=str(tmp_path), test="Doe").metadata.splits
    assert splits == {"train": ["Ant", "Bee"], "val": ["Cow"], "test": ["Doe"], "unused": ["Elk"]}
    for options, message in (({"test": "Dog"}, "Did you mean 'Doe'"), ({"test": "Elk", "val": "Elk"}, "in both")):
        with pytest.raises(ts.UsageError, match=message):
            ts.family(root, **options).pool("test")


def test_small_class_is_excluded_only_at_shots_that_it_cannot_fill(write_classes):
    root = write_classes(images=12)
    rare_classes = {split: ts.family(root).pool(split).names[0] for split in ("train", "test")}
    for name in rare_classes.values():
        for number in range(3, 12):
            (root / name / f"{number}.png").unlink()
    family = ts.family(root, queries=2, ways=3)
    results = ts.evaluate("nearest", family, shots=[1, 5], episodes=3)
    one_shot, five_shot = results.only("accuracy")
    assert one_shot.left_out == {}
    assert five_shot.left_out == {rare_classes["test"]: 3}
    assert f"{rare_classes['test']} (3 items)" in str(results)
    assert (family.pool("test").get_class_indices(family.sample_indexed_episodes("test", range(50)).query.x) == 0).any()
    assert ts.Trainer(family, "protonet").strategies[0].excluded_classes == {}  # Its recipe would have taken 5 shots.
    with pytest.raises(ts.UsageError, match=r"need 5 classes of 7 items.*has 3\. Lower the shots.*split `all`"):
        ts.evaluate("nearest", family, ways=5, shots=[1, 5])


@pytest.mark.parametrize(
    ("relative_path", "message"),
    [
        ("shared", "share 1 classes"),
        ("test_only", "nothing in the train split"),
        ("flat", "no class directories"),
        ("flat/a.png", "is one image"),
        ("bad.zip", "as a directory or zip"),
        ("absent", "There is no file or directory"),
    ],
)
def test_invalid_layout_is_refused(write_classes, tmp_path, write_image, relative_path, message):
    write_classes("shared/train", "ab", 1)
    write_classes("shared/test", "b", 1)
    write_classes("test_only/test", "a", 1)
    write_image(tmp_path / "flat/a.png")
    (tmp_path / "bad.zip").write_text("<html>")
    with pytest.raises(ts.UsageError, match=message):
        ts.family(tmp_path / relative_path).pool("train")


def test_table_role_is_refused(write_classes):
    with pytest.raises(ts.UsageError, match=r"family\.label is for a table"):
        ts.family(write_classes(names="a", images=1), label="kind").pool("test")


@pytest.mark.slow
def test_corrupt_image_is_reported_before_training_starts(write_classes, tmp_path):
    root = write_classes()
    file = root / ts.family(root).pool("val").names[0] / "3.png"
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(ts.UsageError, match=f"{file} is damaged"):
        ts.train(root, "protonet", tmp_path / "run", steps=1)
    assert not (tmp_path / "run").exists()
    assert str(file) in ts.check_family(root).failures[0].detail


def test_uncommon_image_modes_and_formats_keep_their_colours(tmp_path):
    directory = tmp_path / "test/a"
    directory.mkdir(parents=True)
    Image.new("RGBA", (4, 4), (0, 0, 0, 0)).save(directory / "1 clear.png")
    Image.fromarray(np.full((4, 4), 100 * 256, np.uint16)).save(directory / "2 deep.png")
    Image.new("CMYK", (4, 4), (255, 0, 255, 0)).save(directory / "3 print.TIF")
    turned = Image.new("L", (4, 4))
    tags = Image.Exif()
    turned.putpixel((3, 3), 50)
    tags[0x0112] = 3  # upside down
    turned.save(directory / "4 turned.png", exif=tags)
    Image.fromarray(np.full((9, 40), 0.2, np.float32)).save(directory / "5 float.tiff")
    Image.new("RGB", (7, 3), (1, 2, 3)).save(directory / "6 rare_classes.TGA")
    Image.new("RGB", (5, 5), (9, 8, 7)).quantize().save(directory / "7 palette.gif")
    corners = ts.family(tmp_path, image_size=4).pool("test").take(torch.arange(7))[:, :, 0, 0] * 255
    assert corners.round().tolist() == [[255] * 3, [100] * 3, [0, 255, 0], [50] * 3, [51] * 3, [1, 2, 3], [9, 8, 7]]


@pytest.mark.parametrize(("height", "expected_side"), [(8, 16), (40, 40), (300, 256)])
def test_default_image_size_is_the_clamped_shorter_side(write_classes, height, expected_side):
    root = write_classes(names="a", images=1, size=(2 * height, height))
    assert ts.family(root).spec.inputs.shape[1] == expected_side


@pytest.mark.parametrize(("fit", "expected"), [("crop", [0, 0]), ("squeeze", [10, 10]), ("pad", [26, 10])])
def test_fit_determines_the_left_edge_of_a_wide_image(tmp_path, fit, expected):
    (tmp_path / "wide/a").mkdir(parents=True)
    image = Image.new("L", (48, 16))
    image.paste(100, (0, 0, 10, 16))
    image.save(tmp_path / "wide/a/0.png")
    top_and_middle = ts.family(tmp_path / "wide", fit=fit).pool("all").take(torch.tensor(0))[0, [0, 8], 0]
    assert (top_and_middle * 25.5).round().tolist() == expected


@pytest.mark.slow
def test_indexing_100_000_files_decodes_none(tmp_path, write_image, decoded_images):
    content = write_image(tmp_path / "one.png").read_bytes()
    with ZipFile(tmp_path / "many.zip", "w") as archive:
        for number in range(100_000):
            archive.writestr(f"{number % 500}/{number}.png", content + str(number).encode())
    family = ts.family(tmp_path / "many.zip")
    assert sum(len(family.pool(split).items) for split in SPLITS) == 100_000
    assert family.spec
    assert not decoded_images
    family.episodes("test", [0])
    assert len(decoded_images) == 30


def test_cache_is_rebuilt_after_corruption_or_a_file_change(
    write_classes, tmp_path, write_image, decoded_images, monkeypatch
):
    monkeypatch.setenv("TASKSUITE_CACHE", str(tmp_path / "cache"))
    root = write_classes(names="a", images=2)

    def read_images():
        decoded_images.clear()
        pool = ts.family(root).pool("all")
        return pool.take(torch.arange(len(pool.items)))

    expected = read_images()
    assert len(decoded_images) == 4  # Each file is decoded once for its digest and once for its pixels.
    assert torch.equal(read_images(), expected)
    assert len(decoded_images) == 0

    next((tmp_path / "cache").glob("pixels-*.sqlite")).write_bytes(b"truncated" * 100)
    assert torch.equal(read_images(), expected)
    read_images()
    assert len(decoded_images) == 2
    read_images()
    assert len(decoded_images) == 0

    os.utime(write_image(root / "a/0.png", "red"), ns=(1, 1))
    write_image(root / "a/2.png", "blue")
    assert read_images()[[0, 2], :, 0, 0].tolist() == [[1, 0, 0], [0, 0, 1]]
    assert len(decoded_images) == 4


@pytest.mark.slow
def test_dataset_larger_than_memory_loads_only_sampled_items():
    class LargeDataset(torch.utils.data.Dataset):  # 390 GB as floats
        targets = np.arange(500_000) % 100
        loaded_indices = set()  # noqa: RUF012

        def __len__(self):
            return len(self.targets)

        def __getitem__(self, index):
            self.loaded_indices.add(index)
            return torch.rand(3, 256, 256), index % 100

    options = {
        **TRAIN_OPTIONS,
        "family.ways": 2,
        "family.shots": 1,
        "family.queries": 1,
        "train.pool": 2,
        "train.tasks": 1,
    }
    assert ts.train(LargeDataset(), "maml", steps=1, options=options).record.finished
    assert len(LargeDataset.loaded_indices) < 200


@pytest.mark.slow
def test_scores_are_equal_without_the_embedding_cache(monkeypatch):
    expected = ts.evaluate("nearest", "glyphs", episodes=20).scores[0]
    monkeypatch.setattr(embedding_cache, "MAX_TABLE_BYTES", 0)
    assert np.array_equal(ts.evaluate("nearest", "glyphs", episodes=20).scores[0], expected)


def test_test_directory_without_classes_is_skipped(write_classes, tmp_path, write_image):
    write_classes("data/train", "abc", 2)
    write_image(tmp_path / "data/test/0.png")
    family = ts.family(tmp_path / "data")
    assert family.pool("all").names == ["a", "b", "c"]
    assert "such as test/0.png" in family.notes("all")[0]


def test_subdirectory_of_a_single_class_is_not_a_class(write_classes, write_image):
    root = write_classes(names=["cat"], images=3)
    write_image(root / "cat/kittens/0.png")
    pool = ts.family(root).pool("all")
    assert (pool.names, len(pool.items)) == (["cat"], 4)


@pytest.mark.slow
def test_training_classes_are_detected_in_another_letter_case_and_inside_dataset_wrappers(write_classes):
    names = [f"{first}{second}" for first in "abc" for second in "uvwxyz"]
    run = ts.train(write_classes(names=names), "protonet", steps=1, options=TRAIN_OPTIONS)
    upper_case_root = write_classes("upper_case_root", [name.upper() for name in names])
    wrapped = ConcatDataset([Subset(Subset(ImageFolder(upper_case_root), range(144)), range(144))])
    for data in (upper_case_root, wrapped, DataLoader(wrapped)):
        with pytest.raises(ts.UsageError, match="would be too high"):
            ts.evaluate(run, data, split="all")


def test_finished_run_is_not_reused_after_its_images_change(write_classes, tmp_path, write_image):
    root = write_classes()
    ts.train(root, "protonet", tmp_path / "run", steps=1, options=TRAIN_OPTIONS)
    assert ts.train(root, "protonet", tmp_path / "run", steps=1, options=TRAIN_OPTIONS)
    os.utime(write_image(root / ts.family(root).pool("train").names[0] / "0.png"), ns=(1, 1))
    with pytest.raises(ts.UsageError, match="before they changed"):
        ts.train(root, "protonet", tmp_path / "run", steps=1, options=TRAIN_OPTIONS)


@pytest.mark.slow
def test_query_from_a_copy_of_the_support_images_is_refused(write_classes, tmp_path):
    root = write_classes()
    shutil.copytree(root, tmp_path / "copy")
    assert ts.evaluate("nearest", ts.family(root, query_from=str(write_classes("other"))), episodes=5)[0].mean > 0.9
    with pytest.raises(ts.UsageError, match="144 queries could be in their own support"):
        ts.family(root, query_from=str(tmp_path / "copy"))


def test_validation_episodes_shrink_to_fit_small_classes():
    labels = np.repeat(np.arange(12), [8] * 8 + [3, 3, 2, 1])
    run = ts.train(ts.family(np.arange(len(labels)), label=labels, test="7", val="8,9,10,11"), "protonet", steps=1)
    assert 0.5 <= run.log[0]["val_accuracy"] <= 1
