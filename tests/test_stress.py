"""Fault injection and resource limits."""

import subprocess
import sys
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import pytest
from PIL import Image

import tasksuite as ts
from tasksuite.core import errors


@pytest.fixture
def predictor(tmp_path, write_image):
    return ts.adapt("nearest", {"x": [write_image(tmp_path / "x.png")], "y": [write_image(tmp_path / "y.png")]})


@pytest.fixture
def archive_with_traversal_paths(tmp_path, write_image):
    path = tmp_path / "images.zip"
    with ZipFile(path, "w", ZIP_DEFLATED) as archive:
        for index, directory in enumerate(("a", "b", "../../escaped", f"{tmp_path}/escaped")):
            archive.write(write_image(tmp_path / f"{index}.png"), f"{directory}/{index}.png")
    return path


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="The suite uses Linux resource limits.")
def test_quick_stress_suite_reproduces_the_uninterrupted_results():
    script = Path(__file__).parents[1] / "experiments/stress/run.py"
    result = subprocess.run([sys.executable, script, "--quick"], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "same bits" in result.stdout


def test_reading_an_archive_extracts_nothing(tmp_path, predictor, archive_with_traversal_paths):
    predictor.predict(archive_with_traversal_paths)
    assert not (tmp_path / "escaped").exists()
    assert not (tmp_path.parent.parent / "escaped").exists()


def test_oversized_archive_member_is_refused(predictor, archive_with_traversal_paths, monkeypatch):
    monkeypatch.setattr(errors, "MAX_UNPACKED_BYTES", 100)
    with pytest.raises(ts.UsageError, match="unpacks to over"):
        predictor.predict(archive_with_traversal_paths)


@pytest.mark.slow
def test_oversized_image_is_refused(tmp_path, write_image):
    Image.new("1", (13_400, 13_400)).save(tmp_path / "huge.png")
    with pytest.raises(ts.UsageError, match="exceeds limit of 178"):
        ts.adapt("nearest", {"x": [tmp_path / "huge.png"], "y": [write_image(tmp_path / "y.png")]})
