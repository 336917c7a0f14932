import pytest
import torch
from torch.testing import assert_close

import tasksuite as ts


def sample_episodes(name, count, **options):
    return ts.family(name, **options).episodes("test", range(count))


@pytest.mark.slow
def test_noise_changes_only_that_fraction_of_support_labels():
    clean = sample_episodes("glyphs", 400, shots=3)
    noisy = sample_episodes("glyphs", 400, shots=3, label_noise=0.3)
    label_offsets = (noisy.support.y - clean.support.y) % 5
    frequencies = label_offsets.flatten().bincount() / label_offsets.numel()
    assert_close(frequencies, torch.tensor([0.7, *[0.075] * 4]), atol=0.015, rtol=0)
    assert_close((noisy.support.x, noisy.query, noisy.key), (clean.support.x, clean.query, clean.key))


def test_item_keeps_its_noisy_label_with_more_shots():
    small = sample_episodes("glyphs", 20, shots=1, label_noise=0.5).support
    large = sample_episodes("glyphs", 20, shots=4, label_noise=0.5).support
    matching_indices = (small.x.flatten(2)[:, :, None] == large.x.flatten(2)[:, None]).all(-1).int().argmax(-1)
    assert torch.equal(large.y.gather(1, matching_indices), small.y)


@pytest.mark.parametrize(("name", "options"), [("protonet", {"learner.backbone": "identity"}), ("nearest", {})])
def test_way_without_support_items_has_nonzero_probability(name, options):
    (row,) = ts.evaluate(name, ts.family("glyphs", label_noise=0.5), episodes=50, options=options).only("nll")
    assert row.mean < 100


def test_label_and_input_noise_have_the_requested_std():
    clean = sample_episodes("line", 2000)
    noisy = sample_episodes("line", 2000, label_noise=0.5, input_noise=0.2)
    assert (noisy.support.y - clean.support.y).std() == pytest.approx(0.5, rel=0.03)
    assert (noisy.query.x - clean.query.x).std() == pytest.approx(0.2, rel=0.03)
    assert torch.equal(noisy.key.y, clean.key.y)
