from itertools import product

import pytest
import torch
from torch.nn.functional import pad

import tasksuite as ts
from tasksuite.agents.networks.grids import EgocentricEncoder
from tasksuite.agents.networks.heads import HeadContext, HeadShape, head_for
from tasksuite.core.rng import Stream
from tasksuite.grids import OUTSIDE, WALL, Grids, assemble_grids

FEATURES = Stream.of("features", 0).each(4).normal().float()


def test_probabilities_sum_to_one_and_agree_with_point_and_samples():
    x = torch.tensor([[[3, WALL], [0, OUTSIDE]], [[0, 0], [2, 0]]], dtype=torch.int8)
    outcomes = torch.tensor(list(product(range(11), range(11), (0, 2), range(4))))
    first_markers, second_markers, hero_cells, headings = outcomes.T
    cells = torch.stack(
        [first_markers, torch.full_like(headings, WALL), second_markers, torch.full_like(headings, OUTSIDE)], 1
    )
    all_outputs = assemble_grids(cells, hero_cells, headings)[None]
    head = head_for(Grids(2), HeadShape(4))
    context = HeadContext(torch.zeros(1, 0), x=head.extract_carried_inputs(x[None]).expand(1, len(outcomes), -1))

    prediction = head(9 * FEATURES.expand(1, len(outcomes), -1), context)

    probabilities = prediction.log_prob(all_outputs)[0].exp().detach()
    assert abs(probabilities.sum() - 1) < 1e-4
    mode = all_outputs[0, probabilities.argmax()]
    assert torch.equal(prediction.point()[0, 0], mode)
    samples = prediction.sample(Stream.of("draws", 0).each(len(outcomes)))
    mode_frequency = (samples == mode).flatten(2).all(2).float().mean()
    assert abs(mode_frequency - probabilities.max()) < 0.06


def rotate_grids(grids):
    """Rotate the cells and the hero's heading by a quarter turn clockwise."""
    cells, hero = grids.rot90(1, (-2, -1)).unbind(-3)
    return torch.stack([cells, (hero % 4 + 1) * (hero > 0)], -3)


def pad_grids(grids):
    cells, hero = grids.unbind(1)
    return torch.stack([pad(cells, (0, 3, 0, 3), value=OUTSIDE), pad(hero, (0, 3, 0, 3))], 1)


@pytest.mark.parametrize("transform", [rotate_grids, pad_grids])
def test_encoder_and_head_are_invariant(transform):
    support = ts.family("karel", shots=30).episodes("val", [5]).support
    head = head_for(Grids(), HeadShape(4))

    def compute_outputs(x, y):
        context = HeadContext(torch.zeros(0), x=head.extract_carried_inputs(x))
        return EgocentricEncoder()(x), head.encode(y, context), head(FEATURES.expand(30, -1), context).log_prob(y)

    expected = compute_outputs(support.x[0], support.y[0])
    torch.testing.assert_close(compute_outputs(transform(support.x[0]), transform(support.y[0])), expected)
