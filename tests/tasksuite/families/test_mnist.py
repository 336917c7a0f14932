"""The MNIST reader, on small IDX files."""

import gzip
import struct

import pytest
import torch

import tasksuite as ts
from tasksuite.families import mnist
from tasksuite.runs.fingerprints import compute_fingerprint

PIXELS = ts.Stream.of("pixels", 0).each(80).each(28).each(28).below(256).to(torch.uint8)
IMAGES = struct.pack(">4I", 0x803, 80, 28, 28) + PIXELS.numpy().tobytes()
LABELS = struct.pack(">2I", 0x801, 80) + bytes(range(10)) * 8


def write_mnist(directory, images=IMAGES, labels=LABELS, is_gzipped=False):
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in zip(mnist.CHECKSUMS, (images, labels), strict=True):
        if is_gzipped:
            (directory / f"{name}.gz").write_bytes(gzip.compress(content))
        else:
            (directory / name).write_bytes(content)


@pytest.mark.parametrize("is_gzipped", [False, True])
@pytest.mark.parametrize("relative_path", ["mnist", "MNIST/raw", "mnist/MNIST/raw"])
def test_idx_files_are_read(data_root, relative_path, is_gzipped):
    write_mnist(data_root / relative_path, is_gzipped=is_gzipped)
    family = ts.family("mnist")
    pool = family.pool("test")
    assert torch.equal(pool.items[pool.starts[3] :][:8, 0], PIXELS[3::10])
    assert pool.names[3] == "3"
    assert "80 of the split's 10,000 images" in pool.caveat
    assert (family.version, compute_fingerprint(family, "test")) == (1, "e745e8c4e95e")


@pytest.mark.slow
def test_only_the_test_files_are_downloaded(data_root, tmp_path, monkeypatch):
    write_mnist(tmp_path, is_gzipped=True)
    monkeypatch.setattr("pooch.retrieve", lambda url, *_, **kwargs: tmp_path / url.rpartition("/")[2])
    monkeypatch.setattr(mnist, "IMAGE_COUNT", 80)
    assert ts.check_family("mnist")
    assert not ts.family("mnist").pool("test").caveat


def test_training_split_is_refused(data_root):
    with pytest.raises(ts.UsageError, match="Choose from: test"):
        ts.family("mnist").pool("train")


@pytest.mark.parametrize(
    ("files", "file_kind"),
    [
        ({"images": IMAGES[:-1]}, "images"),
        ({"images": gzip.compress(IMAGES)[:-50]}, "images"),
        ({"images": LABELS}, "images"),
        ({"labels": b""}, "labels"),
        ({"labels": LABELS[:-1] + b"\x0a"}, "labels"),
        ({"labels": struct.pack(">2I", 0x801, 1) + b"\x00"}, "labels"),
    ],
)
def test_error_names_the_corrupt_file(data_root, files, file_kind):
    write_mnist(data_root / "mnist", **files)
    with pytest.raises(ts.UsageError, match=f"t10k-{file_kind}"):
        ts.family("mnist").pool("test")


def test_files_named_as_in_the_gzip_header_are_read(data_root):
    write_mnist(data_root / "mnist")
    for path in list((data_root / "mnist").iterdir()):
        path.rename(path.with_name(path.name.replace("-idx", ".idx")))
    assert len(ts.family("mnist").pool("test").items) == 80
