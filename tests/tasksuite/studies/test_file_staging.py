import os
from copy import deepcopy
from pathlib import Path

import pytest

from tasksuite.core import registry
from tasksuite.studies import file_staging
from tasksuite.studies.file_staging import PathTranslator, StagedFiles


@pytest.fixture
def dataset_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TASKSUITE_DATA", str(tmp_path))
    directory = tmp_path.resolve() / "dataset"
    directory.mkdir()
    (directory / "items.txt").write_text("content")
    return directory


def test_installation_redirects_data_root_until_exit(dataset_directory):
    staged_files = StagedFiles.from_jobs([], frozenset([dataset_directory]), pytest.fail)
    variables = dict(os.environ)
    with staged_files.install_on_worker() as translator:
        staged_path = Path(os.environ["TASKSUITE_DATA"], "dataset/items.txt")
        assert staged_path.is_relative_to(translator.staging_directory)
        assert staged_path.read_text() == "content"
    assert dict(os.environ) == variables


def test_installation_registers_driver_names_until_exit():
    staged_files = StagedFiles({}, frozenset(), "empty", None, {"family": {"custom": "package:Custom"}})
    targets = deepcopy(registry.TARGETS)
    with staged_files.install_on_worker():
        assert registry.TARGETS["family"]["custom"] == "package:Custom"
    assert targets == registry.TARGETS


def test_oversized_directory_is_reported_and_not_staged(dataset_directory, monkeypatch):
    monkeypatch.setattr(file_staging, "MAX_STAGED_BYTES", 3)
    warnings = []
    staged_files = StagedFiles.from_jobs([], frozenset([dataset_directory]), warnings.append)
    assert not staged_files.files
    assert staged_files.data_root is None
    assert str(dataset_directory) in warnings[0]


@pytest.mark.parametrize(
    ("driver_text", "worker_text"),
    [
        ("/data/images/a.png", "/staging/data/images/a.png"),
        ("/code/model.py:Model", "/staging/code/model.py:Model"),
        ("hf:/data/images", "hf:/staging/data/images"),
        ("/data/images-2", "/data/images-2"),
        ("omniglot", "omniglot"),
    ],
)
def test_path_translation_is_invertible(driver_text, worker_text):
    translator = PathTranslator("/staging", frozenset({"/data/images", "/code/model.py"}))
    assert translator.to_worker_path(driver_text) == worker_text
    assert translator.to_driver_text(worker_text) == driver_text
