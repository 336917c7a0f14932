"""Export of episodes with `freeze`."""

import json

import numpy as np
import pytest

import tasksuite as ts


def read_examples(arrays, part, episode_index):
    """Return the valid flattened inputs and the targets of the `support` or `query` part of one episode."""
    mask = arrays[f"{part}_mask"][episode_index]
    inputs = arrays["inputs"][arrays[f"{part}_index"][episode_index]]
    return inputs.reshape(len(inputs), -1)[mask], arrays[f"{part}_y"][episode_index][mask]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("glyphs", {"shot_ratio": "1,3", "query_ratio": "1,2", "label_noise": 0.2}),
        ("glyphs", {"shift": 0.2}),
        ("sinusoid", {}),
    ],
)
def test_external_nearest_neighbour_reproduces_the_scores(name, options, tmp_path):
    family = ts.family(name, **options)
    ts.freeze(family, tmp_path / "episodes.npz", episodes=30)
    arrays = dict(np.load(tmp_path / "episodes.npz", allow_pickle=False))
    scores = []
    for index in range(30):
        support_x, support_y = read_examples(arrays, "support", index)
        query_x, query_y = read_examples(arrays, "query", index)
        predictions = support_y[np.square(query_x[:, None] - support_x).sum(-1).argmin(1)]
        scores.append(np.mean(predictions == query_y if arrays["ways"][index] else np.square(predictions - query_y)))
    expected = ts.evaluate("nearest", family, episodes=30)
    assert scores == pytest.approx(expected.scores[0], rel=1e-5)
    assert json.loads(str(arrays["about"]))["fingerprint"] == expected[0].fingerprint


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("bandit --out a.npz", "bandit cannot be frozen: its rollouts depend on the learner's actions"),
        ("line --out a.csv", "must end in .npz"),
        ("line --out a.npz --shots 1,2", "one size"),
        ("line --out a.npz --episodes 10000000", "over 2 GiB"),
    ],
)
def test_invalid_request_is_refused_without_writing(command, message, cli, tmp_path):
    status, _, errors = cli(f"freeze {command}")
    assert status == 2
    assert message in errors
    assert not list(tmp_path.iterdir())
