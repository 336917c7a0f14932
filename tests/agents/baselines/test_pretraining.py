"""Non-episodic training sees the training classes under their global labels."""

import torch

import tasksuite as ts


def test_batch_labels_are_global_class_indices():
    family = ts.family("glyphs", ways=3, shots=2, queries=1)
    pool = family.pool("train")
    trainer = ts.Trainer(family, "pretrain-nearest", {"train.augment": False, "train.tasks": 50})
    ((support, query, key),) = trainer.strategies[0].batch_source.get_batch(0).rounds
    assert support.x.shape[1] == 0
    assert query.ways.shape == (1, len(pool.names))
    assert len(key.y.unique()) > 40
    for image, label in zip(query.x[0], key.y[0], strict=True):
        class_images = pool.take(pool.starts[label] + torch.arange(pool.sizes[label]))
        assert (class_images == image).flatten(1).all(1).any()
