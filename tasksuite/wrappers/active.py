"""Active learning: the learner selects which support items get labels, one per round, and then predicts the queries.

The selection is itself an episode with rewards, `LabelSelectionEpisode`, whose actions are the candidate items. A
heuristic and a learned policy are therefore both learners of that episode, and policy gradients can train the latter.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.core.option_usage import Unused, Usage
from tasksuite.core.rng import Stream
from tasksuite.options import Natural
from tasksuite.predictions import Categorical, Prediction, compute_masked_mean
from tasksuite.protocol import (
    Episode,
    Evidence,
    Family,
    Indices,
    Key,
    Learner,
    Query,
    Round,
    SelectionEpisode,
    Spec,
    Step,
    map_item_fields,
)
from tasksuite.protocol.learner_capabilities import get_picker
from tasksuite.protocol.runner import play
from tasksuite.sampling.plan import SamplingPlan, get_sampling_plan
from tasksuite.spaces import Choice, values
from tasksuite.wrappers.base import FamilyWrapper, replace_size_remedy
from tasksuite.wrappers.requirements import BALANCED_CLASSES, has_balanced_classes

SelectionRuleName = Literal["auto", "random", "uncertain", "diverse"]

_SIZE_REMEDY = "Lower family.active, or change the ways."


class ItemFeatures(NamedTuple):
    """The observation of a selection policy. Each field has the shape `task item`.

    Distances are divided by their mean within the task.

    Attributes:
        is_unlabelled: 1 if the item has no label yet.
        entropy: The entropy of the classifier's prediction for the item.
        confidence: The largest probability of that prediction.
        labelled_distance: The distance to the nearest labelled item. Without any, it is 3 minus `mean_distance`.
        neighbour_labelled_distance: The mean distance from the item's neighbours to their nearest labelled item.
        nearest_distance: The distance to the nearest other item.
        neighbour_distance: The mean distance to its neighbours, which are as many items as a class has.
        mean_distance: The mean distance to all items.
        coverage_gain: How much labelling the item would reduce the items' distances to their nearest labelled item.
        remaining_budget: The unused fraction of the label budget.
        class_coverage: The fraction of the ways that have a label.
    """

    is_unlabelled: Tensor
    entropy: Tensor
    confidence: Tensor
    labelled_distance: Tensor
    neighbour_labelled_distance: Tensor
    nearest_distance: Tensor
    neighbour_distance: Tensor
    mean_distance: Tensor
    coverage_gain: Tensor
    remaining_budget: Tensor
    class_coverage: Tensor


SELECTION_SPEC = Spec(values(len(ItemFeatures._fields)), Choice(), "rewards")


def compute_distances(x: Tensor) -> Tensor:
    """Return the pairwise Euclidean distances within each task, divided by their mean.

    The embeddings `x` have the shape `task item ...`, and the result has the shape `task item item`.
    """
    vectors = x.flatten(2).float()
    distances = torch.cdist(vectors, vectors)
    return distances / distances.mean((1, 2), keepdim=True).clamp(min=1e-9)


def compute_item_features(
    distances: Tensor, labelled_mask: Tensor, probabilities: Tensor, remaining_budget: float, class_coverage: Tensor
) -> ItemFeatures:
    """Compute the observation of a selection policy.

    Args:
        distances: The result of `compute_distances`, of shape `task item item`.
        labelled_mask: Shape `task item`, True for the items that have a label.
        probabilities: The classifier's predictions, of shape `task item way`.
        remaining_budget: The unused fraction of the label budget.
        class_coverage: The fraction of the ways that have a label, of shape `task`.

    Returns:
        Float features of shape `task item`.
    """
    item_count, way_count = probabilities.shape[1:]
    mean_distances = distances.mean(-1)
    labelled_distances = torch.where(labelled_mask[:, None], distances, 2).amin(-1)
    has_labels = labelled_mask.any(1, keepdim=True)
    neighbour_count = min(item_count, max(2, item_count // way_count))
    neighbour_distances, neighbour_indices = distances.topk(neighbour_count, largest=False)
    neighbour_labelled_distances = labelled_distances.gather(1, neighbour_indices.flatten(1))
    coverage_gains = way_count * (labelled_distances[:, None] - distances).relu().mean(-1)
    features = ItemFeatures(
        is_unlabelled=~labelled_mask,
        entropy=torch.special.entr(probabilities).sum(-1),
        confidence=probabilities.amax(-1),
        labelled_distance=torch.where(has_labels, labelled_distances, 3 - mean_distances),
        neighbour_labelled_distance=neighbour_labelled_distances.view_as(neighbour_distances).mean(-1),
        nearest_distance=neighbour_distances[..., :2].amax(-1),  # The first neighbour is the item itself.
        neighbour_distance=neighbour_distances.mean(-1),
        mean_distance=mean_distances,
        coverage_gain=coverage_gains,
        remaining_budget=torch.full_like(coverage_gains, remaining_budget),
        class_coverage=class_coverage[:, None],
    )
    return ItemFeatures(*(feature.float().expand_as(coverage_gains) for feature in features))


def create_selection_policy(logits: Tensor, x: Tensor) -> Categorical:
    """Return a distribution over the item to label next, in which labelled items have probability 0.

    `logits` has the shape `task 1 item`. `x` holds the stacked `ItemFeatures`, and has the shape `task 1 item feature`.
    """
    is_unlabelled = x[..., 0] > 0
    return Categorical(torch.where(is_unlabelled, logits, -1e30))


class SelectionRule(Learner[Tensor]):
    """A heuristic selection policy.

    Args:
        name: "random" selects uniformly, and "uncertain" the item with the highest predictive entropy. Any other name
            selects the item farthest from all labelled items.
    """

    def __init__(self, name: SelectionRuleName) -> None:
        super().__init__(SELECTION_SPEC, None)
        self.name = name

    def init(self, seeds: Tensor) -> Tensor:
        return seeds

    def observe(self, state: Tensor, evidence: Evidence) -> Tensor:
        return state

    def predict(self, state: Tensor, query: Query) -> Prediction:
        features = ItemFeatures(*query.x.unbind(-1))
        if self.name not in ("random", "uncertain"):
            return create_selection_policy(features.labelled_distance, query.x)
        noise = Stream.of("picks", state[:, None]).each(query.x.shape[2]).uniform()
        scores = noise if self.name == "random" else features.entropy + 1e-5 * noise  # The noise breaks ties.
        return create_selection_policy(scores, query.x)


def _reveal_labels(candidates: Evidence, selected_indices: Tensor) -> Evidence:
    """Return the selected items with their labels, followed by the others as unlabelled items."""
    hidden_mask = torch.ones_like(candidates.mask).scatter(1, selected_indices, False)
    order = hidden_mask.byte().argsort(dim=1, stable=True)
    task_indices = torch.arange(len(selected_indices), device=selected_indices.device)[:, None]
    evidence = candidates._replace(
        y=candidates.y * ~hidden_mask,
        reward=candidates.reward * ~hidden_mask,
        mask=~hidden_mask,
        unlabelled=hidden_mask,
    )
    return map_item_fields(lambda tensor: tensor[task_indices, order], evidence)


class LabelSelectionEpisode:
    """An episode with rewards in which each action selects one item to label.

    Args:
        classifier: The learner that adapts to the selected labels.
        full_round: A round with embedded inputs, whose support holds all candidate items and their labels.
        budget: The number of labels to select.
        seeds: One integer per task, for the classifier.
        training: If True, actions are sampled, and the reward is the gain in query accuracy. If False, the most likely
            action is taken, and the reward is 0.
        uses_classifier: If False, the classifier is not run, and the features that depend on it are constant.

    Attributes:
        selected_indices: The support indices selected so far, of shape `task selection`.
    """

    def __init__(
        self,
        classifier: Learner[Any],
        full_round: Round,
        budget: int,
        seeds: Tensor,
        training: bool,
        uses_classifier: bool = True,
    ) -> None:
        self._classifier = classifier
        self._full_round = full_round
        self._budget = budget
        self._seeds = seeds
        self._is_training = training
        self._uses_classifier = uses_classifier
        self._distances = compute_distances(full_round.support.x)

    def _run_classifier(self, evidence: Evidence) -> Tensor:
        """Adapt the classifier to `evidence`, and return the candidates' class probabilities.

        The result has the shape `task item way`. In training, this also updates the stored query accuracy.
        """
        candidates, query, key = self._full_round
        classifier = self._classifier
        if not classifier.takes_unlabelled:
            evidence = evidence.without_unlabelled()
        state = classifier.observe(classifier.init(self._seeds), evidence)
        prediction = classifier.predict(state, Query(candidates.x, candidates.mask, candidates.ways))
        way_count = candidates.ways.shape[1]
        log_probs = [prediction.log_prob(torch.full_like(candidates.y, way)) for way in range(way_count)]
        if self._is_training:
            is_correct = classifier.predict(state, query).point() == key.y
            self._accuracy = compute_masked_mean(is_correct.float(), query.mask)
        return torch.stack(log_probs, -1).exp()

    def _update_observation(self) -> None:
        """Recompute the selection policy's next query from the labels that have been selected so far."""
        candidates = self._full_round.support
        evidence = _reveal_labels(candidates, self.selected_indices)
        if self._uses_classifier:
            probabilities = self._run_classifier(evidence)
        else:
            probabilities = candidates.ways[:, None].expand(-1, candidates.y.shape[1], -1).float()
        labelled_mask = torch.zeros_like(candidates.mask).scatter(1, self.selected_indices, True)
        class_coverage = (evidence.one_hot().sum(1) > 0).float().mean(1)
        remaining_budget = 1 - self.selected_indices.shape[1] / self._budget
        features = compute_item_features(
            self._distances, labelled_mask, probabilities, remaining_budget, class_coverage
        )
        self._observation = Query(torch.stack(features, -1)[:, None], candidates.mask[:, :1], candidates.mask)

    def start(self) -> tuple[Evidence, Query]:
        self.selected_indices = self._full_round.support.y[:, :0]
        self._accuracy = self._distances.new_zeros(len(self._seeds))
        self._update_observation()
        x, mask, ways = self._observation
        empty_evidence = Evidence.labelled(x[:, :0], self.selected_indices, mask[:, :0], ways)
        return empty_evidence._replace(after=x[:, :0]), self._observation

    def step(self, prediction: Prediction, stream: Stream) -> Step:
        action = prediction.sample(stream.each(1)) if self._is_training else prediction.point()
        x, mask, ways = self._observation
        previous_accuracy = self._accuracy
        self.selected_indices = torch.cat([self.selected_indices, action], 1)
        is_last = self.selected_indices.shape[1] == self._budget
        if self._is_training or not is_last:
            self._update_observation()
        key = Key(action, (self._accuracy - previous_accuracy)[:, None])
        if is_last:
            return Step(key, None)
        evidence = Evidence.labelled(x, action, mask, ways)._replace(reward=key.reward, after=self._observation.x)
        return Step(key, (evidence, self._observation))


@dataclass(frozen=True)
class ActiveEpisode(SelectionEpisode):
    """An episode in which the learner receives only the labels that it selects.

    Attributes:
        full_round: The round whose support holds all candidate items and their labels.
        budget: The number of labels to select.
        rule_name: The selection heuristic. "auto" uses the learner's own policy if it has one.
    """

    full_round: Round
    budget: int
    rule_name: SelectionRuleName

    def start(self) -> tuple[Evidence, Query]:
        """Return the candidates without any label, and the query. `select_labels` reveals labels."""
        candidates = self.full_round.support
        return _reveal_labels(candidates, candidates.y[:, :0]), self.full_round.query

    def step(self, prediction: Prediction, stream: Stream) -> Step:
        return Step(self.full_round.key, None)

    def select_labels(self, learner: Learner[Any], seeds: Tensor, embed: Callable[[Tensor], Tensor]) -> Round:
        candidates, query, key = self.full_round
        if not self.budget:
            return Round(_reveal_labels(candidates, candidates.y[:, :0]), query, key)
        learned_policy = get_picker(learner) if self.rule_name == "auto" else None
        embedded_candidates = Evidence(*(tensor.to(seeds.device) for tensor in candidates)).with_inputs(embed)
        selection = LabelSelectionEpisode(
            learner,
            Round(embedded_candidates, query, key),
            self.budget,
            seeds,
            training=False,
            uses_classifier=learned_policy is not None or self.rule_name == "uncertain",
        )
        play(learned_policy or SelectionRule(self.rule_name), selection, seeds)
        return Round(_reveal_labels(candidates, selection.selected_indices.to(candidates.y.device)), query, key)


@dataclass(frozen=True, kw_only=True)
class ActiveWrapper(FamilyWrapper):
    """Replaces the support with unlabelled candidates, among which the learner selects the items to label."""

    @dataclass(frozen=True)
    class Options(FamilyWrapper.Options):
        active: Natural = 0
        """Active learning: the number of unlabelled candidates per class, among which the learner selects the items to
        label. 0 disables it."""
        budget: Natural | None = None
        """Number of labels in an active episode. None means ways times shots. A class that gets no label can only be
        guessed."""
        pick: SelectionRuleName = "auto"
        """Acquisition rule of an active episode: `random`, `uncertain` (highest predictive entropy) or `diverse`
        (farthest from the labelled items), each of which works with any classifier. `auto` is the learner's own policy,
        or else `diverse`."""

        def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
            if not self.active:
                yield Unused("budget", "pick", reason="it applies only to active episodes, and family.active is 0")
            elif self.budget is not None and not usage.is_training:  # Most learners train on supervised episodes.
                yield Unused("shots", reason=f"family.budget={self.budget} sets the number of labels")

    options: Options

    def __post_init__(self) -> None:
        super().__post_init__()
        candidate_count = (self.size[0] or 0) * self.options.active
        if self.budget > candidate_count:
            raise UsageError(
                f"{self.budget} labels cannot be picked among {candidate_count} items. Raise family.active."
            )

    @classmethod
    def find_missing_requirement(cls, option_name: str, family: Family) -> str | None:
        return None if has_balanced_classes(family) else BALANCED_CLASSES

    @classmethod
    def validate_combination(cls, option_names: Collection[str]) -> None:
        for name in ("online", "unlabelled"):
            if name in option_names:
                raise UsageError(
                    f"An active episode has its own unlabelled items and rounds, so it takes no family.{name}. "
                    f"Remove family.{name} or family.active."
                )

    @classmethod
    def is_enabled(cls, options: Options) -> bool:
        return options.active > 0

    @property
    def budget(self) -> int:
        """The number of labels in an episode."""
        if self.options.budget is None:
            return (self.size[0] or 0) * self.shots
        return self.options.budget

    @cached_property
    def _source(self) -> Family:
        """`base` with one support item per candidate: its shots are `family.active`."""
        return self.base.with_size(shots=self.options.active)

    def get_source(self, split: str) -> Family:
        return self._source

    @property
    def spec(self) -> Spec:
        return replace(self.base.spec, picks=True)

    def validate_split(self, split: str) -> dict[str, int]:
        with replace_size_remedy(_SIZE_REMEDY):
            return self._source.validate_split(split)

    def _create_episode(self, full_round: Round) -> ActiveEpisode:
        return ActiveEpisode(full_round, self.budget, self.options.pick)

    def episodes(self, split: str, indices: Indices) -> Episode:
        with replace_size_remedy(_SIZE_REMEDY):
            return self._create_episode(cast(Round, self._source.episodes(split, indices)))

    def get_sampling_plan(self, split: str) -> SamplingPlan | None:
        plan = get_sampling_plan(self._source, split)
        if plan is None:
            return None
        return plan.with_transform(lambda episode, pool, data_stream: self._create_episode(episode))
