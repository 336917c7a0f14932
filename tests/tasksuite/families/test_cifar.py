"""The CIFAR-100 reader, on small files in each of the publisher's formats."""

import os
import pickle
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import tasksuite as ts
from tasksuite.families import cifar
from tasksuite.families.image_sets import load_published_splits
from tasksuite.runs.fingerprints import compute_fingerprint

CLASSES = sorted(name for names in load_published_splits("fc100").values() for name in names)
LABELS = [index % 100 for index in range(700)]
PIXELS = ts.Stream.of("pixels", 0).each(700).each(3072).below(256).to(torch.uint8).numpy()
PARTS = {"train": slice(600), "test": slice(600, None)}


def create_python_2_pickle(rows, labels):
    """Return the opcodes of the publisher's files, whose strings are bytes."""

    def encode_string(content):
        return b"T" + struct.pack("<i", len(content)) + content

    dtype = b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01"
    array += (
        struct.pack("<cHcH", b"M", len(rows), b"M", 3072) + b"\x86" + dtype + b"\x89" + encode_string(rows.tobytes())
    )
    label_list = b"](" + b"".join(b"K" + bytes([label]) for label in labels) + b"e"
    return b"\x80\x02}(" + encode_string(b"data") + array + b"tb" + encode_string(b"fine_labels") + label_list + b"u."


def write_cifar(directory, version, is_archive=False, pixels=PIXELS, serialize=create_python_2_pickle):
    version_directory = directory / f"cifar-100-{version}"
    version_directory.mkdir(parents=True)
    for part, rows in PARTS.items():
        if version == "binary":
            records = np.column_stack([np.zeros(700), LABELS, pixels]).astype(np.uint8)
            records[rows].tofile(version_directory / f"{part}.bin")
        elif version == "python":
            (version_directory / part).write_bytes(serialize(pixels[rows], LABELS[rows]))
        else:
            for index in range(700)[rows]:
                class_directory = version_directory / part / CLASSES[LABELS[index]]
                class_directory.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels[index].reshape(3, 32, 32).transpose(1, 2, 0)).save(
                    class_directory / f"{index}.png"
                )
    if is_archive:
        shutil.make_archive(
            version_directory, "zip" if version == "png" else "gztar", directory, version_directory.name
        )
        shutil.rmtree(version_directory)


def assert_val_pool_matches(name="cifar-fs"):
    pool = ts.family(name).pool("val")
    assert list(pool.names) == load_published_splits(name)["val"]
    for class_name, images in zip(pool.names, pool.items.split(pool.sizes.tolist()), strict=True):
        assert [row.tobytes() for row in images.numpy()] == sorted(map(bytes, PIXELS[CLASSES.index(class_name) :: 100]))


@pytest.mark.slow
@pytest.mark.parametrize("is_archive", [False, True])
@pytest.mark.parametrize("version", ["binary", "python", "png"])
def test_every_format_gives_the_same_episodes(data_root, version, is_archive):
    write_cifar(data_root / "cifar100", version, is_archive)
    assert_val_pool_matches("cifar-fs")
    assert_val_pool_matches("fc100")
    assert (cifar.CifarFS.version, compute_fingerprint(ts.family("cifar-fs"), "test")) == (1, "015c1e5c3f21")


@pytest.mark.slow
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_repickled_batches_are_read(data_root, protocol, order):
    def pickle_batch(rows, labels):
        return pickle.dumps({"data": rows.copy(order), "fine_labels": labels}, protocol)

    write_cifar(data_root / "cifar100", "python", serialize=pickle_batch)
    assert_val_pool_matches()


def test_pickle_cannot_run_code(data_root):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(data_root / "ran"),)

    write_cifar(data_root / "cifar100", "python", serialize=lambda *_: pickle.dumps(DirectoryCreator()))
    with pytest.raises(ts.UsageError, match="only arrays"):
        ts.family("fc100").pool("test")
    assert not (data_root / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("is_archive", [False, True])
@pytest.mark.parametrize("version", ["binary", "python", "png"])
def test_error_names_the_truncated_file(data_root, version, is_archive):
    write_cifar(data_root / "cifar100", version, is_archive)
    path = min(filter(Path.is_file, data_root.rglob("*")))
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(ts.UsageError, match=path.name):
        ts.family("fc100").pool("test")


def test_corrupt_archive_is_refused(data_root):
    write_cifar(data_root / "cifar100", "binary", is_archive=True)
    path = data_root / "cifar100" / cifar.ARCHIVE
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(ts.UsageError, match="damaged"):
        ts.family("fc100").pool("test")


def test_duplicates_are_dropped_without_a_partial_copy_caveat(data_root, monkeypatch):
    monkeypatch.setattr(cifar, "IMAGES_PER_CLASS", 7)
    pixels = PIXELS.copy()
    pixels[[100, CLASSES.index("baby")]] = pixels[0]  # An apple, for training, is now also a baby, for testing.
    write_cifar(data_root / "cifar100", "binary", pixels=pixels)
    pools = [ts.family("cifar-fs").pool(split) for split in ("train", "val", "test")]
    items = torch.cat([pool.items for pool in pools])
    assert len(items) == len(items.unique(dim=0)) == 698
    assert not any(pool.caveat for pool in pools)


@pytest.mark.slow
def test_zip_beside_its_unpacked_directory_counts_once(data_root):
    write_cifar(data_root / "cifar100", "png", is_archive=True)
    write_cifar(data_root / "cifar100", "png")
    assert "140 of the split's 12,000 images" in ts.family("fc100").pool("test").caveat


def test_download_uses_the_binary_version(data_root, tmp_path, monkeypatch):
    write_cifar(tmp_path, "binary", is_archive=True)
    monkeypatch.setattr("pooch.retrieve", lambda url, *_, **kwargs: tmp_path / url.rpartition("/")[2])
    assert_val_pool_matches()
    assert not list(data_root.iterdir())
