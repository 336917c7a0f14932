"""Storing and loading runs."""

import json
import shutil

import pytest
import torch
from torch import nn

import tasksuite as ts

NETWORK_SOURCE = """
from pathlib import Path
from torch import nn

Path(__file__).with_suffix(".executed").touch()

def create_network(space):
    return nn.Sequential(nn.Linear(1, 8), nn.Tanh())
"""


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    return ts.train("sinusoid", "maml", tmp_path_factory.mktemp("run"), steps=3)


@pytest.fixture
def run_directory(trained_run, tmp_path):
    return shutil.copytree(trained_run.path, tmp_path / "run")


def test_loaded_run_scores_as_an_unstored_run(run_directory):
    expected = ts.evaluate(ts.train("sinusoid", "maml", steps=3), episodes=9).records()
    assert ts.evaluate(run_directory, episodes=9).records() == expected


def test_record_holds_default_options_and_library_versions(run_directory):
    record = json.loads((run_directory / "run.json").read_text())
    assert record["learner_options"]["head"] == "auto"
    assert record["versions"]["torch"] == torch.__version__.partition("+")[0]


def test_log_file_equals_the_loaded_log(run_directory):
    assert json.loads((run_directory / "log.jsonl").read_text()) == ts.load(run_directory).log[0]


def test_family_of_a_run_on_one_family_is_that_family(trained_run):
    assert trained_run.family == ts.load(trained_run.path).family == ts.family("sinusoid")


def test_learner_option_can_be_overridden(run_directory):
    default_row = ts.evaluate(run_directory, episodes=9)[0]
    row = ts.evaluate(run_directory, episodes=9, options={"learner.inner_steps": 0})[0]
    assert row.learner_options["inner_steps"] == 0
    assert row.mean != default_row.mean


def test_override_that_changes_the_weight_shapes_is_refused(run_directory):
    with pytest.raises(ts.UsageError, match=r"do not fit.*learner\.backbone"):
        ts.evaluate(run_directory, options={"learner.backbone": "fourier"})


@pytest.mark.parametrize("file_name", ["run.json", "weights.safetensors"])
@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:-3] + b"\xff\xfe\xfd",
        lambda content: b"[]",
    ],
    ids=["empty", "truncated", "altered", "other type"],
)
def test_corrupt_file_is_named(run_directory, file_name, corrupt):
    path = run_directory / file_name
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(ts.UsageError, match=f"damaged: {file_name}"):
        ts.load(run_directory)


def test_newer_format_requests_an_upgrade(run_directory):
    (run_directory / "run.json").write_text('{"format": 99}')
    with pytest.raises(ts.UsageError, match=r"format 99.*Upgrade"):
        ts.load(run_directory)


@pytest.mark.slow
def test_loading_executes_only_the_files_in_code(tmp_path):
    original_file = tmp_path / "mine.py"
    original_file.write_text(NETWORK_SOURCE)
    options = {"learner.backbone": f"{original_file}:create_network"}
    directory = ts.train("sinusoid", "maml", tmp_path / "run", steps=1, options=options).path
    (tmp_path / "moved").mkdir()
    moved_file = shutil.copy(original_file, tmp_path / "moved")
    (tmp_path / "mine.executed").unlink()
    with pytest.raises(ts.UsageError, match="If you trust it, add: --code"):
        ts.load(directory)
    with pytest.raises(ts.UsageError, match="--code"):  # The command names another file that only has the same name.
        ts.evaluate(directory, f"{moved_file}:create_network")
    assert isinstance(ts.load(directory, code=moved_file).learner.network.encoder[1], nn.Tanh)
    assert (tmp_path / "moved/mine.executed").exists()
    assert not (tmp_path / "mine.executed").exists()


@pytest.fixture(scope="module")
def backbone():
    return nn.Linear(1, 4)


@pytest.fixture(scope="module")
def backbone_run(backbone, tmp_path_factory):
    return ts.train("sinusoid", "maml", tmp_path_factory.mktemp("run"), steps=2, options={"learner.backbone": backbone})


def test_loading_requires_the_backbone_object(backbone_run):
    with pytest.raises(ts.UsageError, match="trained with a Linear"):
        ts.load(backbone_run.path)


def test_loading_refuses_another_backbone_architecture(backbone_run):
    with pytest.raises(ts.UsageError, match="Pass an equal object"):
        ts.load(backbone_run.path, options={"learner.backbone": nn.Linear(1, 4, bias=False)})


def test_resuming_refuses_another_backbone_architecture(backbone_run):
    with pytest.raises(ts.UsageError, match="another run"):
        ts.train("sinusoid", "maml", backbone_run.path, steps=2, options={"learner.backbone": nn.Linear(1, 5)})


def test_loading_puts_the_trained_weights_into_a_copy_of_the_backbone(backbone_run, backbone):
    encoder = ts.load(backbone_run.path, options={"learner.backbone": backbone}).learner.network.encoder
    assert torch.equal(encoder.weight, backbone_run.learner.network.encoder.weight)
    assert not torch.equal(encoder.weight, backbone.weight)
