"""Checks of invariant 3: a query's label cannot be predicted without the support."""

import torch
from torch import Tensor

from tasksuite.checks.episodes import sample_single_round
from tasksuite.checks.report import InvariantError, NotApplicable
from tasksuite.protocol import Family, Round
from tasksuite.sampling.pool_family import samples_pool_items
from tasksuite.spaces import Choice, Verdict


def _sample_classification_round(family: Family, episode_count: int) -> Round:
    if not isinstance(family.spec.targets, Choice) or family.spec.feedback != "labels":
        raise NotApplicable("The family has no class labels, which this check needs.")
    return sample_single_round(family, episode_count)


def _compute_chance_accuracy(episode: Round) -> float:
    return float((1 / episode.query.ways.sum(1)).mean())


def _is_above_baseline(is_correct: Tensor, baseline_accuracy: float) -> bool:
    """Return whether the mean of `is_correct`, of shape `task item`, exceeds the baseline by five standard errors."""
    if is_correct.numel() == 0:
        return False
    accuracies = is_correct.double().mean(1)
    standard_error = accuracies.std() / len(accuracies) ** 0.5
    return bool(accuracies.mean() - baseline_accuracy > 5 * standard_error + 1e-6)


def _test_majority_classifier(features: Tensor, labels: Tensor) -> Tensor:
    """Fit each feature value's most frequent label on half of the tasks, and test that rule on the other half.

    The result is True for each item of the second half whose label it predicts correctly.
    """
    train_count = len(features) // 2
    ways = int(labels.max()) + 1
    pair_indices = (features[:train_count] * ways + labels[:train_count]).flatten()
    pair_counts = pair_indices.bincount(minlength=(int(features.max()) + 1) * ways).view(-1, ways)
    return pair_counts.argmax(1)[features[train_count:]] == labels[train_count:]


def _test_nearest_neighbour_classifier(inputs: Tensor, labels: Tensor) -> Tensor:
    """Return whether each item in the second half of the tasks has the label of its nearest item in the first half."""
    train_count = len(inputs) // 2
    points = inputs.reshape(*inputs.shape[:2], -1).float()
    points = points[..., points.flatten(0, 1).std(0) > 0]
    nearest_indices = torch.cdist(points[train_count:], points[:train_count].flatten(0, 1)).argmin(-1)
    return labels[:train_count].flatten()[nearest_indices] == labels[train_count:]


def check_label_permutation(family: Family) -> None:
    """Check that a classifier fitted to other episodes labels queries no better than chance."""
    if isinstance(family.spec.targets, Verdict):
        raise NotApplicable("The family's binary labels have a fixed meaning (`Verdict`), so they are not permuted.")
    if samples_pool_items(family):
        episode = _sample_classification_round(family, 4000)
        is_correct = _test_majority_classifier(family.pool("test").get_class_indices(episode.query.x), episode.key.y)
    else:
        episode = _sample_classification_round(family, 400)
        is_correct = _test_nearest_neighbour_classifier(episode.query.x, episode.key.y)
    chance_accuracy = _compute_chance_accuracy(episode)
    if _is_above_baseline(is_correct, chance_accuracy):
        raise InvariantError(
            f"Other episodes predict {is_correct.float().mean():.0%} of the query labels, against "
            f"{chance_accuracy:.0%} by chance. Permute the labels in each episode."
        )


def check_query_shuffling(family: Family) -> None:
    """Check that the order of the queries does not reveal their labels."""
    episode = _sample_classification_round(family, 400)
    labels = episode.key.y
    support_labels = episode.support.y
    common_length = min(labels.shape[1], support_labels.shape[1])
    if isinstance(family.spec.targets, Verdict):  # One verdict may be the majority in both the support and the queries.
        positive_fractions = labels.double().mean(1)
        chance_accuracy = float(torch.maximum(positive_fractions, 1 - positive_fractions).mean())
    else:
        chance_accuracy = _compute_chance_accuracy(episode)
    # With unbalanced queries, any two labels agree more often than chance, however well they are shuffled.
    pair_agreement = float((labels[:, :, None] == labels[:, None]).double().mean())
    positions = torch.arange(labels.shape[1]).expand_as(labels)
    matches_support = labels[:, :common_length] == support_labels[:, :common_length]
    predictors = (
        ("its position", _test_majority_classifier(positions, labels), chance_accuracy),
        ("the support label at its position", matches_support, chance_accuracy),
        ("the previous query", labels[:, 1:] == labels[:, :-1], pair_agreement),
    )
    for description, is_correct, baseline_accuracy in predictors:
        if _is_above_baseline(is_correct, baseline_accuracy):
            raise InvariantError(f"A query's label can be predicted from {description}. Shuffle the queries.")
