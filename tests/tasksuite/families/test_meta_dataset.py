"""The aircraft, textures and flowers readers, on small copies in the publishers' layouts."""

import hashlib
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat
from torchvision import datasets

import tasksuite as ts
from tasksuite.families.image_sets import load_published_splits

PARTS = ("train", "val", "test")


def list_all_classes(family):
    return sorted(name for names in load_published_splits(family).values() for name in names)


def write_aircraft(parent):
    """Write white images, each with a bounding box whose colour encodes its class and part."""
    directory = parent / "fgvc-aircraft-2013b/data"
    (directory / "images").mkdir(parents=True)
    classes = list_all_classes("aircraft")
    (directory / "variants.txt").write_text("\n".join(classes))
    (directory / "images_box.txt").write_text("".join(f"{number:07} 3 5 12 9\n" for number in range(300)))
    for green, part in enumerate(PARTS):
        rows = [f"{100 * green + red:07} {name}" for red, name in enumerate(classes)]
        (directory / f"images_variant_{part}.txt").write_text("\n".join(rows))
        for red, row in enumerate(rows):
            image = Image.new("RGB", (20, 16), "white")
            image.paste((red, green, 0), (2, 4, 12, 9))
            image.save(directory / f"images/{row[:7]}.jpg", "png")


def write_textures(parent, write_image):
    directory = parent / "dtd/dtd"
    (directory / "labels").mkdir(parents=True)
    for green, part in enumerate(PARTS):
        files = [f"{name}/{name}_{green}.jpg" for name in list_all_classes("textures")]
        (directory / f"labels/{part}1.txt").write_text("\n".join(files))
        for red, file in enumerate(files):
            write_image(directory / "images" / file, (red, green, 0))


def write_flowers(data_root, write_image, monkeypatch):
    directory = data_root / "flowers-102"
    for index in range(306):
        write_image(directory / f"jpg/image_{index + 1:05}.jpg", (index % 102, index // 102, 0))
    savemat(directory / "imagelabels.mat", {"labels": np.arange(306) % 102 + 1})
    savemat(
        directory / "setid.mat", dict(zip(("trnid", "valid", "tstid"), np.arange(1, 307).reshape(3, -1), strict=True))
    )
    for key, file in {"label": "imagelabels.mat", "setid": "setid.mat"}.items():
        checksum = hashlib.md5((directory / file).read_bytes()).hexdigest()
        monkeypatch.setitem(datasets.Flowers102._file_dict, key, (file, checksum))


def assert_pools_match(family):
    for split in PARTS:
        pool = ts.family(family).pool(split)
        assert list(pool.names) == load_published_splits(family)[split]
        assert pool.items.shape[1:] == (3, 84, 84)
        colours = [[list_all_classes(family).index(name), green, 0] for name in pool.names for green in range(3)]
        assert pool.items.amin((2, 3)).tolist() == pool.items.amax((2, 3)).tolist() == colours


@pytest.mark.slow
def test_aircraft_are_cropped_to_their_boxes(data_root):
    write_aircraft(data_root / "aircraft")
    assert_pools_match("aircraft")
    assert "45 of the split's 1,500 images" in ts.family("aircraft").pool("test").caveat


def test_error_names_the_incomplete_box_file(data_root):
    write_aircraft(data_root)
    (data_root / "fgvc-aircraft-2013b/data/images_box.txt").write_text("0000000 1 1 2 2")
    with pytest.raises(ts.UsageError, match=r"images_box\.txt"):
        ts.family("aircraft").pool("test")


@pytest.mark.slow
def test_flowers_are_partial_once_a_listed_file_is_missing(data_root, write_image, monkeypatch, clear_pool_caches):
    write_flowers(data_root, write_image, monkeypatch)
    assert_pools_match("flowers")
    assert not ts.family("flowers").pool("test").caveat
    (data_root / "flowers-102/jpg/image_00005.jpg").unlink()
    clear_pool_caches()
    assert "47 of the split's 48 images" in ts.family("flowers").pool("test").caveat


def test_error_names_the_missing_list(data_root, write_image):
    write_textures(data_root / "textures", write_image)
    (data_root / "textures/dtd/dtd/labels/val1.txt").unlink()
    with pytest.raises(ts.UsageError, match=r"val1\.txt"):
        ts.family("textures").pool("test")


@pytest.mark.slow
def test_failed_download_is_removed_and_successful_download_is_cached(
    data_root, tmp_path, write_image, monkeypatch, clear_pool_caches
):
    write_textures(tmp_path / "publisher", write_image)
    calls = []

    def download_failing_once(url, download_root, md5):
        calls.append(url)
        shutil.copytree(tmp_path / "publisher/dtd", download_root)
        if len(calls) == 1:
            raise ConnectionResetError("reset")

    monkeypatch.setattr(datasets.dtd, "download_and_extract_archive", download_failing_once)
    with pytest.raises(ts.UsageError, match=r"Could not download.*TASKSUITE_DATA/textures/"):
        ts.family("textures").pool("test")
    assert not list((tmp_path / "cache").rglob("*.jpg"))
    assert_pools_match("textures")
    clear_pool_caches()
    assert_pools_match("textures")
    assert len(calls) == 2
    assert not list(data_root.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("parent", ["", "textures"])
def test_textures_load_from_the_publishers_archive_with_its_stray_files(data_root, tmp_path, write_image, parent):
    write_textures(tmp_path / "torchvision", write_image)
    directory = shutil.copytree(tmp_path / "torchvision/dtd/dtd", data_root / parent / "dtd")
    (directory / "images/waffled/.directory").write_text("[Dolphin]")
    (directory / "imdb").mkdir()
    with (directory / "labels/train1.txt").open("a") as file:
        file.write("\r\n\r\n")
    assert_pools_match("textures")


def test_flowers_load_from_the_publishers_files(data_root, write_image, monkeypatch):
    write_flowers(data_root, write_image, monkeypatch)
    (data_root / "flowers-102/setid.mat").unlink()
    (data_root / "flowers-102").rename(data_root / "flowers")
    assert_pools_match("flowers")
