"""Removal of duplicate rows, arrays and images."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import tasksuite as ts
from tasksuite.families.user_data import contents
from tasksuite.families.user_data.image_digests import compute_pixel_digests
from tasksuite.readers.image_files import list_files

LABELS = np.arange(300) // 20


def count_items(family, split="all"):
    return len(family.pool(split).items)


def create_table(values):
    return pd.DataFrame(values).add_prefix("x").assign(species=LABELS)


@pytest.mark.parametrize(("width", "decimals"), [(1, 8), (2, 2), (4, 1)])
def test_doubled_table_equals_the_original(width, decimals):
    table = create_table(np.random.default_rng(0).normal(size=(300, width)).round(decimals))
    original = ts.family(table, label="species")
    doubled = ts.family(pd.concat([table, table]), label="species")
    assert torch.equal(doubled.pool("all").items, original.pool("all").items)
    assert "Dropped 300" in doubled.notes("all")[0]


@pytest.mark.parametrize("is_text", [False, True], ids=["binary", "through text"])
def test_float32_copies_of_rows_are_dropped(is_text):
    values = np.random.default_rng(0).normal(size=(300, 3))
    copies = values.astype(np.float32)
    copies = (copies.astype(str) if is_text else copies).astype(np.float64)
    assert count_items(ts.family(pd.concat([create_table(values), create_table(copies)]), label="species")) == 300


def test_float32_copies_of_regression_rows_in_another_task_are_dropped():
    values = np.random.default_rng(0).normal(size=(300, 3))
    values = np.concatenate([values, values[:20].astype(np.float32)])
    assert count_items(ts.family((values[:, :2], values[:, 2]), task=np.r_[LABELS, LABELS[-20:]])) == 300


def test_timestamps_that_are_equal_in_float32_are_distinct():
    rng = np.random.default_rng(0)
    values = np.tile(np.c_[rng.normal(size=150), rng.uniform(1e9, 2e9, 150)], (2, 1))
    values[150:, 1] += 1
    assert count_items(ts.family((values, np.tile(LABELS[:150], 2)), trusted=1)) == 300


@pytest.mark.parametrize(("shape", "level_count"), [((8, 8), 17), ((512,), 2)], ids=["small images", "fingerprints"])
def test_copies_of_long_discrete_rows_are_dropped(shape, level_count):
    x = np.random.default_rng(0).integers(level_count, size=(300, *shape)).astype(np.float32)
    assert count_items(ts.family((np.concatenate([x, x]), np.tile(LABELS, 2)))) == 300


def test_jpegs_with_equal_drafts_are_compared_in_full(tmp_path):
    """A checkerboard and its inverse have the same mean in each block."""
    board = (np.indices((32, 32)).sum(0) % 2 * 255).astype(np.uint8)
    (tmp_path / "boards").mkdir()
    for index, pixels in enumerate([board, 255 - board, board]):
        Image.fromarray(pixels).save(tmp_path / f"boards/{index}.jpg", comment="x" * index)
    first, inverse, copy = compute_pixel_digests(list_files(tmp_path / "boards"))
    assert first == copy != inverse


def test_repeated_one_hot_rows_are_kept():
    x = np.eye(20)[np.random.default_rng(0).integers(20, size=(300, 2))].reshape(300, -1)
    assert count_items(ts.family((x, LABELS))) == 300


def test_copies_with_missing_cells_and_different_row_numbers_are_dropped():
    rng = np.random.default_rng(0)
    table = create_table(rng.normal(size=(300, 3)))
    table.loc[::3, "x0"] = np.nan
    assert count_items(ts.family(pd.concat([table, table]).assign(row=rng.permutation(600)), label="species")) == 300


@pytest.mark.parametrize(
    "create_values",
    [
        lambda rng: rng.integers(3, size=(300, 3)),
        lambda rng: rng.integers(5, size=(300, 2)) * 0.37,
        lambda rng: rng.choice(["a", "b", "c"], (300, 2)),
        lambda rng: rng.integers(18, 80, (300, 1)),
        lambda rng: rng.normal(size=(300, 1)).round(1),
        lambda rng: rng.normal(size=(300, 3)) * (rng.random((300, 1)) < 0.5),
    ],
    ids=["small integers", "scaled integers", "categories", "ages", "coarse", "zero-inflated"],
)
def test_rows_that_repeat_by_chance_are_kept(create_values):
    assert count_items(ts.family(create_table(create_values(np.random.default_rng(0))), label="species")) == 300


def test_row_in_two_splits_stays_in_training():
    x = np.random.default_rng(0).normal(size=(300, 3))
    x[-1] = x[0]
    family = ts.family((x, LABELS), test="14", val="13")
    assert [count_items(family, split) for split in ("train", "test")] == [260, 19]


def test_repeated_measurements_and_shared_designs_are_kept():
    rng = np.random.default_rng(0)
    x = np.tile(rng.normal(size=(10, 3)), (30, 1))
    assert count_items(ts.family(x, task=LABELS, target=rng.normal(size=300))) == 300


def test_tasks_that_label_the_same_items_keep_them():
    rng = np.random.default_rng(0)
    x = np.tile(rng.normal(size=(20, 3)), (15, 1))
    assert count_items(ts.family(x, task=LABELS, label=rng.integers(2, size=300))) == 300


def test_rows_copied_to_another_task_are_dropped(patients):
    copy = patients[patients.patient == "p0"].assign(patient="again")
    assert count_items(ts.family(pd.concat([patients, copy]), task="patient", target="score")) == len(patients)


class ListDataset(torch.utils.data.Dataset):
    def __init__(self, inputs, labels):
        self.pairs = list(zip(inputs, labels, strict=True))

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, index):
        return self.pairs[index]


@pytest.mark.parametrize("shape", [(4,), (400,), (5, 3), (3, 16, 16)])
@pytest.mark.parametrize("wrap", [lambda x, y: (x, y), lambda x, y: (list(x), y), ListDataset])
def test_duplicate_arrays_are_dropped(shape, wrap):
    x = np.random.default_rng(0).random((300, *shape))
    x[1::2] = x[::2]
    assert count_items(ts.family(wrap(x, LABELS))) == 150


def test_pillow_images_are_compared_across_modes():
    images = [Image.fromarray(pixels) for pixels in np.random.default_rng(0).integers(256, size=(6, 8, 8), dtype="u1")]
    copies = [image.convert("RGBA") for image in images]
    assert count_items(ts.family((images + copies, np.arange(12) % 3))) == 6


@pytest.mark.parametrize("suffix", ["png", "bmp", "tiff", "webp"])
def test_reencoded_file_is_dropped(write_classes, suffix):
    root = write_classes(names="a", images=3)
    Image.open(root / "a/0.png").save(root / f"a/copy.{suffix}", compress_level=0, lossless=True)
    assert count_items(ts.family(root)) == 3


@pytest.mark.parametrize("name", ["copy.jpg", "copy.png"])
def test_large_jpeg_matches_its_copy(tmp_path, write_image, name):
    (tmp_path / "photos/a").mkdir(parents=True)
    original = Image.open(write_image(tmp_path / "noise.png", size=(600, 600)))
    original.save(tmp_path / "photos/a/0.jpg")
    original.rotate(90).save(tmp_path / "photos/a/1.jpg")
    copy = original if name == "copy.jpg" else Image.open(tmp_path / "photos/a/0.jpg")
    copy.save(tmp_path / "photos/a" / name, optimize=True, comment="another file")
    assert count_items(ts.family(tmp_path / "photos")) == 2


def test_spec_and_splits_need_no_digests(write_classes, monkeypatch):
    monkeypatch.setattr(contents, "compute_pixel_digests", None)
    family = ts.family(write_classes())
    assert family.spec
    assert family.splits == ("train", "val", "test")


def test_split_of_copies_is_refused(write_classes, tmp_path):
    write_classes("set/train", "ab")
    write_classes("set/val", "d")
    shutil.copytree(tmp_path / "set/train/a", tmp_path / "set/test/c")
    with pytest.raises(ts.UsageError, match=r"Every example in the test split .* is a copy"):
        ts.family(tmp_path / "set").pool("test")


def test_large_directory_drops_identical_files_and_refuses_reencoded_ones(write_classes, monkeypatch):
    monkeypatch.setattr(contents, "MAX_EAGER_ITEM_COUNT", 10)
    root = write_classes()
    shutil.copy(root / "class 0/0.png", root / "class 0/same.png")
    assert count_items(ts.family(root)) == 144
    Image.open(root / "class 0/1.png").save(root / "class 0/other.bmp")
    with pytest.raises(ts.UsageError, match=r"other\.bmp is .*1\.png"):
        ts.evaluate("nearest", root, episodes=2)


@pytest.mark.slow
def test_large_dataset_is_compared_by_check(monkeypatch):
    monkeypatch.setattr(contents, "MAX_EAGER_ITEM_COUNT", 10)
    monkeypatch.setattr(contents, "_MAX_MATRIX_SIZE", 10)
    x = np.random.default_rng(0).random((300, 4))
    x[-1] = x[0]
    report = ts.check_family(ListDataset(x, LABELS))
    assert "1 inputs of the data in memory are copies" in report.failures[0].detail
    assert "duplicates were not removed" in report.notes[0]
