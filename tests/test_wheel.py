"""The built wheel is complete, and runs the quick start offline."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import PathDistribution
from pathlib import Path
from zipfile import ZipFile

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PACKAGE_DIRECTORIES = ("tasksuite", "agents", "environments")
QUICKSTART_SCRIPT = """
import socket, sys, warnings
from pathlib import Path

warnings.simplefilter("error", DeprecationWarning)
warnings.simplefilter("error", FutureWarning)
socket.socket.connect = None

import tasksuite.agents, tasksuite.environments

experiments_directory, install_directory = sys.argv[1:]
assert all(install_directory in package.__file__ for package in (tasksuite.agents, tasksuite.environments))
sys.path.append(experiments_directory)

import quickstart

for _, options in quickstart.DEMOS.values():
    options["train.steps"] = 2
quickstart.main(Path("figure.png"))
"""


@pytest.fixture(scope="module")
def wheel_path(tmp_path_factory):
    source_directory = tmp_path_factory.mktemp("source")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source_directory)
    for name in PACKAGE_DIRECTORIES:
        shutil.copytree(ROOT / name, source_directory / name)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=source_directory, check=True)
    (path,) = source_directory.glob("dist/*.whl")
    return path


@pytest.fixture(scope="module")
def install_directory(wheel_path, tmp_path_factory):
    directory = tmp_path_factory.mktemp("installed")
    with ZipFile(wheel_path) as archive:
        archive.extractall(directory)
    return directory


def test_wheel_is_pure_python(wheel_path):
    assert wheel_path.name.endswith("-py3-none-any.whl")


@pytest.mark.parametrize("pattern", ["*.py", "*.pyi", "*.toml", "*.html", "*.js"])
def test_wheel_contains_every_source_file(install_directory, pattern):
    source_names = [path.name for name in PACKAGE_DIRECTORIES for path in (ROOT / name).rglob(pattern)]
    assert sorted(path.name for path in install_directory.rglob(pattern)) == sorted(source_names)


def test_requirements_have_lower_bounds_only(install_directory):
    distribution = PathDistribution(next(install_directory.glob("*.dist-info")))
    requirements = [line.partition(";")[0] for line in distribution.requires]
    assert "torch>=2.16" in requirements
    assert not [line for line in requirements if "<" in line or "==" in line or "~" in line]


def test_quick_start_runs_from_the_wheel_offline_without_warnings(install_directory, tmp_path):
    command = [sys.executable, "-c", QUICKSTART_SCRIPT, ROOT / "experiments", install_directory]
    environment = {**os.environ, "PYTHONPATH": str(install_directory)}
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert output.count("transformer") == 3
    assert (tmp_path / "figure.png").stat().st_size > 10_000
