from pathlib import Path

import pytest
import torch

from tasksuite import data
from tasksuite.core import atomic_io, cache
from tasksuite.core.blob_cache import BlobCache


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="It reads Linux's list of memory maps.")
def test_loaded_tensors_do_not_map_their_file(tmp_path):
    atomic_io.save_tensors(tmp_path / "a.safetensors", {"x": torch.arange(9)})
    tensors, _ = atomic_io.load_tensors(tmp_path / "a.safetensors")
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert tensors["x"].tolist() == list(range(9))


def test_write_retries_while_the_file_is_in_use(tmp_path, monkeypatch):
    errors = [PermissionError(), PermissionError()]
    replace_path = Path.replace

    def replace_when_closed(source, destination):
        if errors:
            raise errors.pop()
        return replace_path(source, destination)

    monkeypatch.setattr(Path, "replace", replace_when_closed)
    atomic_io.write_file(tmp_path / "run.json", b"new")
    assert (tmp_path / "run.json").read_bytes() == b"new"


def read_cached(content):
    return data.load_cached_tensors("entry", lambda: ({}, content))[1]


def read_mapped(content):
    return data.load_cached_bytes("entry", lambda file: str(file.write(content.encode())))[0].numpy().tobytes().decode()


def read_blob(content):
    return BlobCache("entry").fetch([b"key"], lambda indices: [content.encode()])[0].decode()


@pytest.mark.parametrize("read_entry", [read_cached, read_mapped, read_blob])
def test_another_version_replaces_a_cache_entry(read_entry, tmp_path, monkeypatch):
    monkeypatch.setenv("TASKSUITE_CACHE", str(tmp_path))
    monkeypatch.setattr("tasksuite.core.blob_cache.MIN_FREE_BYTES", 0)
    assert [read_entry("old"), read_entry("new")] == ["old", "old"]
    file_count = len(list(tmp_path.iterdir()))
    for module in (cache, atomic_io):
        monkeypatch.setattr(module, "get_library_version", lambda: "0.1.0+0123456789ab")
    assert read_entry("new") == "new"
    assert len(list(tmp_path.iterdir())) == file_count
