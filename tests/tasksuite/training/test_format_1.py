"""Resuming a run of format 1."""

import numpy as np
import pytest

import tasksuite as ts
from tasksuite.readers.image_files import compute_cache_key

OPTIONS = {"train.tasks": 2, "train.val_episodes": 2}


def create_examples(seed):
    inputs = np.random.default_rng(seed).normal(size=(600, 4)).astype("float32")
    return [(x, index % 30) for index, x in enumerate(inputs)]


@pytest.fixture
def run(tmp_path):
    """A run on a list, whose record has the version and the content checksum of format 1."""
    run = ts.train(create_examples(0), "protonet", tmp_path, steps=1, options=OPTIONS)
    pool = run.family.pool("all")
    (metadata,) = run.record.facts.values()
    metadata.content = compute_cache_key([pool.checksum, *pool.names])
    run.record.model_copy(update={"versions": {"tasksuite": "0.1.0"}}).save(run.path)
    return run


@pytest.mark.slow
def test_run_on_the_same_list_is_resumed(run):
    assert ts.train(create_examples(0), "protonet", run.path, steps=1, options=OPTIONS).log == run.log


@pytest.mark.slow
def test_run_on_another_list_is_rejected(run):
    with pytest.raises(ts.UsageError, match="holds another run: the checksum of in-memory"):
        ts.train(create_examples(1), "protonet", run.path, steps=1, options=OPTIONS)
