from itertools import count, product

import pytest

import tasksuite as ts
from tasksuite.readers.image_directory import index_image_directory


@pytest.fixture
def write_tree(tmp_path, write_image):
    shades = count()

    def write_levels(*levels):
        for parts in product(*levels, ("0.png", "1.png")):
            write_image(tmp_path.joinpath("data", *parts), (next(shades), 0, 0))
        return tmp_path / "data"

    return write_levels


def test_merged_directories_are_reported(write_tree):
    classes, _, warnings = index_image_directory(write_tree("ab", "xy"))
    assert list(classes) == ["a", "b"]
    assert "a/x and a/y" in warnings[0]
    assert "family.class_depth=2" in warnings[0]


def test_class_depth_1_confirms_the_merge(write_tree):
    assert not index_image_directory(write_tree("ab", "xy"), 1).warnings


def test_single_subdirectory_is_not_reported(write_tree):
    assert not index_image_directory(write_tree("ab", ["images"])).warnings


def test_class_depth_counts_from_below_enclosing_and_split_directories(write_tree):
    write_tree(["outer"], ["train"], "a", "xy")
    classes, splits, _ = index_image_directory(write_tree(["outer"], ["test"], "b", "x"), 2)
    assert splits == {"a/x": "train", "a/y": "train", "b/x": "test"}
    assert [len(files) for files in classes.values()] == [2, 2, 2]


def test_class_depth_may_count_a_single_group(write_tree):
    assert list(index_image_directory(write_tree("a", "xy"), 2).classes) == ["x", "y"]


def test_images_above_class_depth_are_reported(write_tree):
    write_tree("a")
    assert "2 images that are in no class directory" in index_image_directory(write_tree("ab", "xy"), 2).warnings[0]


def test_excessive_class_depth_is_refused(write_tree):
    with pytest.raises(ts.UsageError, match=r"class_depth=3 exceeds.*class_depth=2"):
        index_image_directory(write_tree("ab", "xy"), 3)


@pytest.fixture
def genotype_directory(write_tree):
    root = write_tree(["AA", "Aa", "aa"])
    if len(list(root.iterdir())) < 3:
        pytest.skip("The file system ignores letter case.")
    return root


def test_siblings_that_differ_in_case_are_distinct_classes(genotype_directory):
    pool = ts.family(genotype_directory).pool("all")
    assert pool.names == ["AA", "Aa", "aa"]
    assert pool.sizes.tolist() == [2, 2, 2]


def test_predictor_keeps_added_siblings_that_differ_in_case(genotype_directory, write_classes):
    predictor = ts.adapt("nearest", write_classes("first", ["AA", "other"], images=1))
    assert sorted(predictor.add(genotype_directory).classes) == ["AA", "Aa", "aa", "other"]


def test_spellings_in_different_splits_are_one_class(write_tree):
    write_tree(["train"], ["Cat", "dog"])
    classes, _, _ = index_image_directory(write_tree(["test"], ["cat", "dog"]))
    assert [len(files) for files in classes.values()] == [4, 4]


def test_family_option_selects_the_classes(write_tree):
    assert ts.family(write_tree("ab", "xy"), class_depth=2).pool("all").names == ["a/x", "a/y", "b/x", "b/y"]


def test_run_does_not_impose_its_class_depth_on_a_support(write_tree, write_classes):
    family = ts.family(write_tree("abc", "uvwxyz"), class_depth=2, ways=2, queries=1, image_size=16)
    run = ts.train(family, "protonet", steps=1, options={"train.val_episodes": 2})
    assert ts.adapt(run, write_classes("support", "pq", images=1)).classes == ["p", "q"]
