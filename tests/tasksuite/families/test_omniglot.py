"""Omniglot's class splits and its archive reader."""

import random
from io import BytesIO
from zipfile import ZipFile

import pytest
import torch
from PIL import Image

import tasksuite as ts
from tasksuite.families import omniglot


def sample_class_names(family, split, episode_count=2000):
    """Return the class name of each support item of each episode."""
    pool = family.pool(split)
    item_indices = family.sample_indexed_episodes(split, range(episode_count)).support.x
    return [[pool.names[index] for index in class_indices] for class_indices in pool.get_class_indices(item_indices)]


@pytest.mark.slow
@pytest.mark.parametrize(("split", "classes"), [("train", 4112), ("val", 688), ("test", 1692)])
def test_default_split_matches_the_published_lists(omniglot_directory, split, classes):
    names = ts.family("omniglot").pool(split).names
    assert len(names) == classes
    published_list = omniglot_directory / "vinyals" / f"{split}.txt"
    if not published_list.exists():
        pytest.skip("The published_list lists are not beside the archives.")
    assert set(names) == set(published_list.read_text().split())


def test_lake_tests_on_the_evaluation_alphabets(omniglot_directory):
    family = ts.family("omniglot", partition="lake", rotations=False)
    assert [len(family.pool(split).names) for split in family.splits] == [964 - 172, 172, 659]


def test_no_character_is_sampled_in_two_splits_under_any_rotation(omniglot_directory):
    family = ts.family("omniglot")
    characters_by_split = [
        {name.rpartition("/")[0] for row in sample_class_names(family, split) for name in row}
        for split in family.splits
    ]
    assert len(set.union(*characters_by_split)) == sum(map(len, characters_by_split)) > 1600


def test_rotation_applies_to_every_drawing_of_a_class(omniglot_directory):
    pool = ts.family("omniglot").pool("test")
    upright, rotated = (
        pool.items[pool.starts[pool.names.index(f"ULOG/character01/rot{angle}")] :][:20] for angle in ("000", "090")
    )
    assert torch.equal(upright.rot90(1, (-2, -1)), rotated)
    assert upright.float().mean() < 50
    assert upright.max() > 200


@pytest.mark.slow
def test_within_alphabet_episodes_have_one_alphabet_and_results_report_it(omniglot_directory):
    family = ts.family("omniglot", within_alphabet=True, partition="lake", ways=20)
    alphabets = [{name.partition("/")[0] for name in row} for row in sample_class_names(family, "test", 500)]
    assert set(map(len, alphabets)) == {1}
    assert len(set.union(*alphabets)) == 20
    results = ts.evaluate("nearest", family, episodes=5)
    assert results[0].family_options["within_alphabet"]
    assert "within_alphabet=True" in str(results)
    assert ts.check_family(family)


def test_episode_with_a_large_index_is_sampled_directly(omniglot_directory):
    assert ts.family("omniglot", ways=60).episodes("train", [10**12]).query.x.shape == (1, 300, 1, 28, 28)


def write_archive(path, order_seed=0):
    """Write two characters whose drawings differ in the position of one dot."""
    entries = [(character, drawing) for character in (1, 2) for drawing in range(1, 21)]
    random.Random(order_seed).shuffle(entries)
    with ZipFile(path, "w") as archive:
        archive.writestr("__MACOSX/images/Latin/character01/._0001_01.png", b"not an image")
        for character, drawing in entries:
            image = Image.new("1", (105, 105), 1)
            content = BytesIO()
            image.paste(0, (4 * drawing, 30 * character, 4 * drawing + 8, 30 * character + 8))
            image.save(content, "png")
            archive.writestr(f"images/Latin/character0{character}/000{character}_{drawing:02}.png", content.getvalue())
    return path


def test_member_order_does_not_change_the_drawings(tmp_path):
    (first, names), (second, _) = (
        omniglot._decode_archive(write_archive(tmp_path / f"{seed}.zip", seed), 2) for seed in (1, 2)
    )
    assert torch.equal(first["drawings"], second["drawings"])
    assert "Latin/character02" in names


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: content[:-200],
        lambda content: b"<html>",
        lambda content: content[:1000] + bytes(500) + content[1500:],
    ],
    ids=["truncated", "html", "overwritten"],
)
def test_error_names_the_corrupt_archive(tmp_path, corrupt):
    path = write_archive(tmp_path / "images.zip")
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(ts.UsageError, match=r"images\.zip is damaged.*Replace it"):
        omniglot._decode_archive(path, 2)


def test_incomplete_archive_is_refused(tmp_path):
    with pytest.raises(ts.UsageError, match="40 drawings of 2 characters"):
        omniglot._decode_archive(write_archive(tmp_path / "images.zip"), 964)


@pytest.mark.slow
def test_partition_that_tests_on_training_classes_is_refused(omniglot_directory):
    run = ts.train("omniglot", "protonet", steps=1, ways=5, options={"train.pool": 5, "train.val_episodes": 1})
    with pytest.raises(ts.UsageError, match="944 classes of that test split"):
        ts.evaluate(run, options={"family.partition": "lake"})
    assert ts.evaluate(run, episodes=2, options={"family.within_alphabet": True})
