"""The miniImageNet and tieredImageNet readers, on small copies in each layout."""

import pytest

import tasksuite as ts
from tasksuite.families import imagenet
from tasksuite.families.image_sets import load_published_splits

MINI = load_published_splits("mini-imagenet")
TIERED = load_published_splits("tiered-imagenet")
NUMBERS = (7, 30, 100, 2000)  # Their lexicographic order differs from their numerical order.


@pytest.fixture
def write_ilsvrc(data_root, write_image):
    """Write images whose red channel is their class index, and whose green channel is their rank in the class."""

    def write_images(names, relative_path="imagenet"):
        for red, name in enumerate(names):
            for green, number in enumerate(NUMBERS, 1):
                write_image(data_root / relative_path / name / f"{name}_{number}.JPEG", (red, green, 0))

    return write_images


def write_csv(data_root, files):
    (data_root / "miniimagenet").mkdir(exist_ok=True)
    (data_root / "miniimagenet/val.csv").write_text(
        "filename,label\n" + "".join(f"{name},{name[:9]}\n" for name in files)
    )


def get_image_ranks(pool):
    """Return the green value of each image of the first class."""
    return pool.items[: pool.sizes[0], 1, 0, 0].tolist()


@pytest.mark.parametrize("name", ["mini-imagenet", "tiered-imagenet"])
def test_missing_data_error_gives_the_expected_layout(data_root, name):
    with pytest.raises(ts.UsageError, match=r"never downloaded.*WordNet id.*TASKSUITE_DATA/imagenet/"):
        ts.family(name).pool("test")


@pytest.mark.parametrize(("listed_ranks", "expected"), [((2, 3, 9), [2, 3]), (None, [1, 2, 3])])
def test_ravi_layout_is_read(data_root, write_image, listed_ranks, expected):
    for red, name in enumerate(MINI["val"]):
        for green in (1, 2, 3):
            write_image(data_root / f"miniimagenet/images/{name}{green:08}.jpg", (red, green, 0), (100, 60))
    if listed_ranks:
        write_csv(data_root, [f"{name}{rank:08}.jpg" for name in MINI["val"] for rank in listed_ranks])
    pool = ts.family("mini-imagenet").pool("val")
    assert pool.items.shape[1:] == (3, 84, 84)
    assert list(pool.names) == MINI["val"]
    assert get_image_ranks(pool) == expected
    assert pool.items[pool.starts, 0, 0, 0].tolist() == list(range(16))
    assert f"{16 * len(expected)} of the split's 9,600 images" in pool.caveat


@pytest.mark.parametrize("endings", [("00000002.jpg", "00000003.jpg"), ("_30.JPEG", "_100.JPEG")])
def test_csv_selects_from_ilsvrc(data_root, write_ilsvrc, monkeypatch, endings):
    monkeypatch.setattr(imagenet, "MINI_IMAGES_PER_CLASS", 2)
    write_ilsvrc(MINI["val"])
    write_csv(data_root, [name + ending for name in MINI["val"] for ending in endings])
    pool = ts.family("mini-imagenet").pool("val")
    assert sorted(get_image_ranks(pool)) == [2, 3]
    assert not pool.caveat


def test_first_images_are_used_with_a_caveat_without_the_csv(write_ilsvrc, monkeypatch):
    monkeypatch.setattr(imagenet, "MINI_IMAGES_PER_CLASS", 2)
    write_ilsvrc(MINI["val"], "imagenet/train")
    pool = ts.family("mini-imagenet").pool("val")
    assert get_image_ranks(pool) == [1, 2]
    assert "Without val.csv" in pool.caveat


@pytest.mark.parametrize("content", ["<html>\n<body>", f"filename,label\na.jpg,{MINI['train'][0]}"])
def test_invalid_csv_is_refused(data_root, content):
    write_csv(data_root, [])
    (data_root / "miniimagenet/val.csv").write_text(content)
    with pytest.raises(ts.UsageError, match=r"val\.csv"):
        ts.family("mini-imagenet").pool("val")


def test_tiered_decodes_only_the_requested_split(data_root, write_ilsvrc):
    write_ilsvrc([*TIERED["val"][:6], TIERED["train"][0]])
    (data_root / "imagenet" / TIERED["train"][0] / "broken.JPEG").write_bytes(b"")
    family = ts.family("tiered-imagenet", queries=2)
    assert get_image_ranks(family.pool("val")) == [1, 2, 3, 4]
    assert "6 of the split's 97 classes" in family.pool("val").caveat
    assert family.episodes("val", [0]).query.x.shape == (1, 10, 3, 84, 84)
    with pytest.raises(ts.UsageError, match=r"broken\.JPEG is damaged"):
        family.pool("train")


def test_stray_image_does_not_change_a_class(data_root, write_ilsvrc, write_image, clear_pool_caches):
    name = MINI["test"][0]
    write_ilsvrc([name])
    expected = get_image_ranks(ts.family("mini-imagenet").pool("test"))
    write_image(data_root / "imagenet" / name / "folder.jpg", (0, 77, 0))
    clear_pool_caches()
    assert get_image_ranks(ts.family("mini-imagenet").pool("test")) == expected
