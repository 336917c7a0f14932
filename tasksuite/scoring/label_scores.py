"""Attributes an episode's score to its classes, for episodes that contain every test class."""

import torch
from torch import Tensor

from tasksuite.predictions import Categorical
from tasksuite.protocol.metrics import Metric
from tasksuite.protocol.runner import Transcript


def compute_label_scores(metric: Metric, transcript: Transcript) -> Tensor:
    """Attribute an episode's score to its labels, as a delete-one-class jackknife would without playing it again.

    A label's score is the sum of its own queries' differences from a perfect score, less the improvement in the other
    queries' scores if it were removed from the predictions in which it is the most probable wrong label.

    Args:
        metric: A metric of classification.
        transcript: Played classification episodes.

    Returns:
        Shape `task way`.
    """
    rounds = transcript.rounds[transcript.adaptation_round_count :]
    predictions = transcript.predictions[transcript.adaptation_round_count :]
    query_counts = torch.cat([round_.query.mask for round_ in rounds], 1).sum(1, keepdim=True).clamp(min=1)
    way_count = rounds[0].query.ways.shape[1]
    totals = torch.zeros(len(query_counts), way_count, dtype=torch.float64, device=query_counts.device)
    for (_, query, key), prediction in zip(rounds, predictions, strict=True):
        scores = metric.score(prediction, key).double()
        totals.scatter_add_(1, key.y, torch.where(query.mask, scores - (metric.perfect or 0.0), 0))
        if isinstance(prediction, Categorical):
            logits = prediction.logits[..., :way_count]
            competing_labels = logits.scatter(-1, key.y[..., None], -torch.inf).argmax(-1)
            reduced_prediction = Categorical(logits.scatter(-1, competing_labels[..., None], -torch.inf))
            improvements = (metric.score(reduced_prediction, key).double() - scores).nan_to_num(0, 0, 0)
            totals.scatter_add_(1, competing_labels, torch.where(query.mask, -improvements, 0))
    return totals / query_counts
