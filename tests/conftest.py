"""Fixtures that the whole test suite shares."""

import gc
import os
import shutil
import sys
from pathlib import Path
from zlib import crc32

import numpy as np
import pytest
from hypothesis import settings
from PIL import Image

from tasksuite.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_collection_finish(session):
    gc.freeze()  # Otherwise every full collection traverses the objects of all imported libraries.
    session.config.add_cleanup(gc.unfreeze)
    # Hypothesis cannot find the referrers of its random generator once they are frozen.
    session.config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random`")


@pytest.fixture(scope="session", autouse=True)
def isolate_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TASKSUITE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def omniglot_directory():
    """The directory of Omniglot's archives. Tests never download, so the test is skipped if they are missing."""
    directory = Path(os.environ.get("TASKSUITE_DATA", "missing")) / "omniglot"
    if not (directory / "images_background.zip").exists():
        pytest.skip("Omniglot's archives are not in $TASKSUITE_DATA/omniglot.")
    return directory


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """A function that runs a command in `tmp_path`, and returns its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_command(command):
        monkeypatch.setattr(sys, "argv", ["tasksuite", *command.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command


@pytest.fixture
def browser():
    """Headless Chromium, with a fake camera that shows a test pattern."""
    from selenium import webdriver

    driver_path = shutil.which("chromedriver")
    if not driver_path:
        pytest.skip("Chromium and chromedriver are not installed.")
    options = webdriver.ChromeOptions()
    flags = "headless=new no-sandbox disable-dev-shm-usage disable-background-networking window-size=1300,900"
    for flag in [*flags.split(), "use-fake-device-for-media-stream", "use-fake-ui-for-media-stream"]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as chromium:
        yield chromium


@pytest.fixture
def write_image():
    """A function that writes PNG data to a path with any suffix, and returns the path.

    The image is filled with `colour`, or else with noise that is seeded by the names of the file and its directory.
    """

    def write_png(path, colour=None, size=(8, 8)):
        if colour:
            image = Image.new("RGB", size, colour)
        else:
            generator = np.random.default_rng(crc32(f"{path.parent.name}/{path.name}".encode()))
            image = Image.frombytes("RGB", size, generator.bytes(3 * size[0] * size[1]))
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path, "png")
        return path

    return write_png


@pytest.fixture
def write_classes(tmp_path):
    """A function that writes one directory of noisy single-colour images per class, and returns their parent."""

    def write_directories(root="album", names=tuple(f"class {index}" for index in range(18)), images=8, size=(16, 16)):
        for name in names:
            class_directory = tmp_path / root / name
            class_directory.mkdir(parents=True, exist_ok=True)
            colour = np.random.default_rng(crc32(name.encode())).integers(30, 225, 3)
            noise = np.random.default_rng(crc32(f"{root}/{name}".encode())).integers(-9, 9, (images, *size[::-1], 3))
            for index, pixels in enumerate(colour + noise):
                Image.fromarray(pixels.astype(np.uint8)).save(class_directory / f"{index}.png")
        return tmp_path / root

    return write_directories


@pytest.fixture
def patients():
    """A table of 30 patients with 24 rows each: score = patient offset + 30 * dose + noise with std 5."""
    import pandas as pd

    generator = np.random.default_rng(0)
    patient_indices = np.repeat(np.arange(30), 24)
    dose = generator.normal(size=720)
    patient_offsets = 1000 + 100 * generator.normal(size=30)
    score = patient_offsets[patient_indices] + 30 * dose + 5 * generator.normal(size=720)
    return pd.DataFrame(
        {
            "patient": [f"p{index}" for index in patient_indices],
            "dose": dose.round(4),
            "ward": generator.choice(["a", "b"], 720),
            "score": score.round(2),
        }
    )
