import sys

import pytest

from tasksuite.core import module_loader
from tasksuite.core.local_modules import list_imported_files


@pytest.fixture
def write_files(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", False)

    def write(sources):
        for name, source in sources.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(source)

    return write


@pytest.mark.parametrize(
    "statement",
    [
        "import kit.first",
        "from kit import first",
        "from kit.first import *",
        "def load():\n    import kit.first as first",
        "import importlib\nimportlib.import_module('kit.first')",
        "ENVIRONMENT = 'kit.first:Maze-v0'",
    ],
)
def test_imports_are_followed_transitively(statement, write_files, tmp_path):
    sources = {
        "root.py": f"import os, numpy, tasksuite, not_installed\n{statement}",
        "kit/__init__.py": "",
        "kit/first.py": "from .inner import second",
        "kit/inner/second.py": "from ..first import x\nimport third",
        "third.py": "import root",
    }
    write_files(sources | {"kit/unused.py": "", "unused.py": ""})
    assert list_imported_files(tmp_path / "root.py") == {tmp_path / name for name in sources}


def test_unchanged_file_is_executed_once(write_files, tmp_path):
    write_files({"root.py": ""})
    assert module_loader.load_module(tmp_path / "root.py") is module_loader.load_module(tmp_path / "root.py")


@pytest.mark.slow
@pytest.mark.parametrize(
    "statement", ["from loader_kit.middle import VALUE", "VALUE = __import__('loader_' + 'leaf').VALUE"]
)
def test_edited_import_is_executed_again(statement, write_files, tmp_path):
    write_files(
        {"root.py": statement, "loader_kit/__init__.py": "", "loader_kit/middle.py": "from loader_leaf import *"}
    )
    for value in (1, 2):
        write_files({"loader_leaf.py": f"VALUE = {value}"})
        assert value == module_loader.load_module(tmp_path / "root.py").VALUE


@pytest.mark.slow
def test_files_in_two_directories_get_their_own_siblings(write_files, tmp_path):
    for name in ("a", "b"):
        write_files({f"{name}/root.py": "from loader_utils import NAME", f"{name}/loader_utils.py": f"NAME = {name!r}"})
    assert [module_loader.load_module(tmp_path / name / "root.py").NAME for name in "ab"] == ["a", "b"]


@pytest.mark.slow
def test_disabled_reloading_keeps_the_loaded_code(write_files, tmp_path):
    write_files({"root.py": "VALUE = 1"})
    module_loader.load_module(tmp_path / "root.py")
    write_files({"root.py": "VALUE = 2"})
    with module_loader.disable_reloading():
        assert module_loader.load_module(tmp_path / "root.py").VALUE == 1
    assert module_loader.load_module(tmp_path / "root.py").VALUE == 2
