"""Initializing a backbone from another run with `train.start`."""

import json
import shutil

import pytest
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.runs.records import serialize_record

GLYPHS = ts.family("glyphs", ways=3, shots=2, queries=1)
FAST_OPTIONS = {"train.val_episodes": 2, "train.compile": False, "train.tasks": 2}


def train_briefly(family, learner, directory, options=None, code=()):
    return ts.train(family, learner, directory, steps=2, options=FAST_OPTIONS | (options or {}), code=code)


@pytest.fixture(scope="module")
def pretrained_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pretrained")
    return train_briefly(GLYPHS, "pretrain-nearest", directory, {"learner.backbone": "conv4-thin"})


@pytest.mark.slow
def test_backbone_is_initialized_from_start(pretrained_run):
    learner = ts.Trainer(GLYPHS, "maml", FAST_OPTIONS | {"train.start": pretrained_run.path}).learner
    assert_close(list(learner.network.encoder.parameters()), list(pretrained_run.learner.encoder.parameters()))


@pytest.mark.slow
def test_frozen_backbone_is_unchanged_by_training(pretrained_run, tmp_path):
    train_briefly(GLYPHS, "leo", tmp_path, {"train.start": pretrained_run.path, "train.frozen": True, "train.pool": 4})
    assert_close(ts.load(tmp_path).learner.encoder.state_dict(), pretrained_run.learner.encoder.state_dict())


@pytest.mark.parametrize(
    ("learner", "options", "message"),
    [
        ("protonet", {"learner.backbone": "mlp"}, "other shapes"),
        ("protonet", {"train.frozen": True}, "nothing to learn"),
        ("nearest", {}, "has none"),
    ],
)
def test_incompatible_learner_is_rejected(pretrained_run, learner, options, message):
    with pytest.raises(ts.UsageError, match=message):
        ts.Trainer(GLYPHS, learner, FAST_OPTIONS | {"train.start": pretrained_run.path} | options)


@pytest.mark.slow
def test_backbone_stays_frozen_after_start_is_deleted(tmp_path):
    start = train_briefly("line", "maml", tmp_path / "start")
    directory = tmp_path / "frozen"
    options = {"train.start": start.path, "train.frozen": True}
    expected_mse = ts.evaluate(train_briefly("line", "maml", directory, options), episodes=5)[0].mean
    shutil.rmtree(start.path)
    loaded = ts.load(directory)
    resumed = train_briefly("line", "maml", directory, options)
    for run in (loaded, loaded.with_options({"test_steps": 1}), resumed):
        assert all(name.startswith("head.") for name in run.learner.get_initial_weights())
        assert ts.evaluate(run, episodes=5)[0].mean == expected_mse
        assert len(run.earlier) == 1


@pytest.mark.slow
def test_start_executes_only_code_that_command_names(tmp_path):
    original_file = tmp_path / "net.py"
    original_file.write_text("from torch import nn\nnet = nn.Linear(1, 4)\n")
    start = train_briefly("line", "maml", tmp_path / "start", {"learner.backbone": f"{original_file}:net"})
    import_marker = tmp_path / "imported"
    other_file = tmp_path / "other.py"
    other_file.write_text(original_file.read_text() + f"open({str(import_marker)!r}, 'w').close()\n")
    record_file = start.path / "run.json"
    record_file.write_text(serialize_record(json.loads(record_file.read_text().replace("net.py", "other.py"))))

    options = {"train.start": start.path}
    with pytest.raises(ts.UsageError, match="--code"):
        train_briefly("line", "maml", None, options)
    assert not import_marker.exists()
    train_briefly("line", "maml", None, options, code=other_file)
    assert import_marker.exists()
    train_briefly("line", "maml", None, options | {"learner.backbone": f"{other_file}:net"})


@pytest.mark.slow
def test_training_classes_of_any_previous_run_are_never_tested(tmp_path, omniglot_directory):
    options = {"learner.backbone": "mlp", "train.ways": 3, "train.pool": 3}
    first = train_briefly("omniglot", "protonet", tmp_path / "first", options)
    second = train_briefly(GLYPHS, "protonet", tmp_path / "second", options | {"train.start": first.path})
    third = train_briefly(GLYPHS, "protonet", tmp_path / "third", options | {"train.start": second.path})
    for classes in ("characters", "alphabets"):
        overlapping_family = ts.family("omniglot", partition="lake", classes=classes)
        for run in (first, third, third.path):
            with pytest.raises(ts.UsageError, match="would be too high"):
                ts.evaluate(run, overlapping_family, episodes=2)
        with pytest.raises(ts.UsageError, match="would be too high"):
            train_briefly(overlapping_family, "protonet", None, {"train.start": third.path})
    assert ts.evaluate(third, "omniglot", episodes=2)
