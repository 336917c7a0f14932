from hashlib import sha256
from io import BytesIO
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import tasksuite as ts
from tasksuite.core import output_files
from tasksuite.plotting import episode_figure


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.png", "a.PNG", "a.pdf", "a.svg", "a.gif"])
def test_show_replaces_its_output_until_it_is_modified(name, tmp_path):
    path = tmp_path / name
    ts.show("bandit", path, shots=2)
    first_content = path.read_bytes()
    ts.show("bandit", path, shots=2, index=1)
    assert path.read_bytes() != first_content
    modified_content = bytearray(path.read_bytes())
    modified_content[100] ^= 1
    path.write_bytes(modified_content)
    with pytest.raises(ts.UsageError, match=f"{name} exists and is not an unmodified output"):
        ts.show("bandit", path, shots=2)
    assert path.read_bytes() == modified_content


@pytest.mark.parametrize("image_format", ["png", "gif"])
def test_signed_image_has_the_same_pixels(image_format):
    pixels = np.arange(64, dtype=np.uint8).reshape(8, 8)
    buffer = BytesIO()
    Image.fromarray(pixels).save(buffer, image_format)
    content = output_files.sign_content(buffer.getvalue(), f".{image_format}", "show")
    Image.open(BytesIO(content)).verify()
    assert np.array_equal(Image.open(BytesIO(content)).convert("L"), pixels)


def test_signed_svg_is_well_formed(tmp_path):
    ts.show("line", tmp_path / "a.svg")
    assert ElementTree.parse(tmp_path / "a.svg").getroot().tag.endswith("svg")


def test_show_refuses_a_foreign_file_before_work_starts(tmp_path, monkeypatch):
    Image.new("RGB", (4, 4)).save(tmp_path / "photo.png")
    monkeypatch.setattr(episode_figure, "play", lambda *_: pytest.fail("An episode was played."))
    with pytest.raises(ts.UsageError, match=r"photo\.png exists"):
        ts.show("line", tmp_path / "photo.png")


def test_freeze_replaces_its_output_but_not_an_extended_copy(tmp_path):
    path = tmp_path / "episodes.npz"
    ts.freeze("line", path, episodes=2)
    ts.freeze("line", path, episodes=3)
    with np.load(path) as archive:
        arrays = dict(archive)
    assert len(arrays["ways"]) == 3
    np.savez(path, **arrays, predictions=np.zeros(3))
    with pytest.raises(ts.UsageError, match=r"episodes\.npz exists"):
        ts.freeze("line", path, episodes=3)


def test_output_of_another_command_is_not_replaced(tmp_path):
    ts.show("line", tmp_path / "a.png")
    with pytest.raises(ts.UsageError, match="tasksuite generate"):
        output_files.validate_output_file(tmp_path / "a.png", "generate")


@pytest.mark.parametrize("name", ["directory.png", "dangling.png", "empty.png", "empty.png/a.png"])
def test_unusable_output_path_is_refused(name, tmp_path):
    (tmp_path / "directory.png").mkdir()
    (tmp_path / "dangling.png").symlink_to(tmp_path / "missing")
    (tmp_path / "empty.png").touch()
    with pytest.raises(ts.UsageError, match=name):
        output_files.validate_output_file(tmp_path / name, "show")


@pytest.mark.slow
@pytest.mark.parametrize("name", [".DS_Store", "Thumbs.db", "Desktop.ini", "._run.json", ".gitkeep"])
def test_directory_with_only_system_files_is_empty(name, tmp_path):
    (tmp_path / name).write_bytes(b"metadata")
    ts.train("line", "cnp", tmp_path, steps=1, options={"train.val_episodes": 2})
    assert (tmp_path / name).read_bytes() == b"metadata"


@pytest.mark.parametrize("name", [".env", "download.partial", ".notes.partial"])
def test_directory_with_a_user_file_is_not_empty(name, tmp_path):
    (tmp_path / name).touch()
    with pytest.raises(ts.UsageError, match=f"holds other files, such as {name}"):
        output_files.validate_empty_directory(tmp_path)


@pytest.mark.parametrize("manifest", [{}, {"a.csv": ["0"]}])
def test_manifest_protects_unlisted_content(manifest, tmp_path):
    (tmp_path / "a.csv").write_bytes(b"1")
    output_files.validate_manifest_files(tmp_path, ["a.csv", "missing.csv"], {"a.csv": [sha256(b"1").hexdigest()]})
    with pytest.raises(ts.UsageError, match=r"a\.csv was not written by"):
        output_files.validate_manifest_files(tmp_path, ["a.csv"], manifest)


@pytest.mark.slow
def test_generate_replaces_only_its_own_figure(tmp_path):
    run = ts.train("density-2d", "cnp", steps=1, options={"train.val_episodes": 2})
    support = np.random.default_rng(0).normal(size=(5, 2)) / 10
    for seed in (0, 1):
        ts.generate(run, support, tmp_path / "new.png", seed=seed)
    Image.new("RGB", (4, 4)).save(tmp_path / "new.png")
    with pytest.raises(ts.UsageError, match=r"new\.png exists"):
        ts.generate(run, support, tmp_path / "new.png")
