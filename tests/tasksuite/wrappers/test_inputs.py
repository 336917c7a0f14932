import pytest
import torch
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.wrappers.inputs import warp_images

NAVIGATION_OPTIONS = {"horizon": 3, "shots": 2, "reach": 9}


def compute_centroid(image):
    coordinates = torch.arange(41.0) - 20
    return [float((image[0, 0].sum(axis) * coordinates).sum() / image.sum()) for axis in (0, 1)]


def play_oracle(**options):
    family = ts.family("navigation", **NAVIGATION_OPTIONS, **options)
    return ts.play(ts.learner("oracle", family), family.episodes("test", range(500)))


@pytest.fixture(scope="module")
def noisy_transcript():
    return play_oracle(input_noise=0.2)


@pytest.mark.parametrize(("scale", "shear", "expected"), [(2, 0, [8, -12]), (1, 0.5, [7, -6])])
def test_warp_moves_a_dot_to_the_expected_position(scale, shear, expected):
    image = torch.zeros(1, 1, 41, 41)
    image[0, 0, 20 - 6, 20 + 4] = 1
    assert compute_centroid(warp_images(image, scale, shear)) == pytest.approx(expected, abs=0.01)


@pytest.mark.slow
def test_noisy_environment_passes_the_family_checks():
    assert ts.check_family(ts.family("navigation", **NAVIGATION_OPTIONS, input_noise=0.2))


def test_observation_noise_does_not_affect_the_oracle(noisy_transcript):
    for clean_round, noisy_round in zip(play_oracle().rounds, noisy_transcript.rounds, strict=True):
        assert_close(clean_round.key, noisy_round.key)


def test_revisited_state_gets_new_noise(noisy_transcript):
    # Both rollouts start at the origin.
    first_observations = noisy_transcript.rounds[0].query.x[:, 0]
    second_observations = noisy_transcript.rounds[noisy_transcript.adaptation_round_count].query.x[:, 0]
    assert (first_observations - second_observations).std() == pytest.approx(0.2 * 2**0.5, rel=0.1)


def test_observation_has_the_same_noise_in_query_and_evidence(noisy_transcript):
    first_round, second_round = noisy_transcript.rounds[:2]
    assert torch.equal(second_round.support.x, first_round.query.x)
    assert torch.equal(second_round.support.after, second_round.query.x)
