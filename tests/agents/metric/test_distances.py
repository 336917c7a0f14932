import pytest
import torch

import tasksuite as ts


@pytest.mark.parametrize("name", ["matching", "imp", "siamese", "relation", "gnn"])
@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
def test_empty_way_ranks_last_even_for_distant_query(name, distance):
    family = ts.family(torch.zeros(200, 2), label=list(range(20)) * 10)
    learner = ts.learner(name, family, {"backbone": "identity", "distance": distance}).eval()
    support_x = torch.tensor([[[1.0, 0.0], [1.0, 400.0]]])
    query_x = torch.tensor([[[0.0, 1e3]]])
    episode = ts.Round.labelled(support_x, torch.tensor([[0, 2]]), query_x, torch.tensor([[0]]), ways=3)

    (prediction,) = ts.play(learner, episode).predictions

    farther_logit, empty_logit, nearer_logit = prediction.logits[0, 0].tolist()
    assert empty_logit == pytest.approx(min(farther_logit, nearer_logit) - 1, abs=0.2)
    if name not in ("relation", "gnn"):  # Their untrained networks outweigh a cosine distance.
        assert nearer_logit > farther_logit
