import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from tasksuite import data


@pytest.fixture(scope="session")
def oracle():
    """The names of oracle.py, which pytest's importlib mode cannot import as a sibling module."""
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("oracle.py"))))


@pytest.fixture(scope="session")
def published_directory():
    directory = data.find_dataset_directory("karel")
    if not directory:
        pytest.skip("$TASKSUITE_DATA has no directory named karel.")
    return directory
