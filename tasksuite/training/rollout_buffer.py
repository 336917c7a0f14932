"""Collects the trials of one training step with rewards, and computes the advantage of each action.

A trial is all the rollouts that a learner plays on one task. Its actions lie along the `item` axis.
"""

from operator import itemgetter
from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional

from tasksuite.predictions import (
    Categorical,
    Normal,
    Prediction,
    Valued,
    apply_action_mask,
    concatenate_action_masks,
    concatenate_predictions,
)
from tasksuite.protocol import Episode, Learner, PackedRounds, Round, Spec, concatenate_items
from tasksuite.protocol.metrics import RETURN, compute_task_scores
from tasksuite.protocol.runner import Transcript, create_preprocess_function, map_items, map_tensors, play
from tasksuite.rl.advantages import compute_advantages, compute_linear_baseline, compute_returns
from tasksuite.sampling.item_transforms import hash_items
from tasksuite.training.recipe import Recipe


class TrialBatch(NamedTuple):
    """The played trials of several tasks.

    An observation occurs as a query, as evidence and as an action's outcome, but is stored and embedded only once.
    """

    seeds: Tensor  # task
    observations: Tensor  # task observation ...; preprocessed
    packed_rounds: PackedRounds  # Its inputs are indices into `observations`, and are the same for every task.
    actions: Tensor  # task item ...
    log_prob: Tensor  # task item; of each action, under the behaviour policy
    advantages: Tensor  # task item
    value_targets: Tensor  # task item; the critic's regression targets, or zeros without a critic
    returns: Tensor  # task; the scored return
    action_mask: Tensor | None = None  # task item action; None if the environment published no mask
    policy: Normal | Categorical | None = None  # The behaviour policy, if TRPO has a closed-form KL divergence for it.

    @property
    def mask(self) -> Tensor:
        """Whether each action is valid, of shape `task item`."""
        return self.packed_rounds.query.mask

    def select_tasks(self, tasks: Tensor | slice) -> TrialBatch:
        """Return the trials that a tensor of indices or a slice selects."""
        return map_tensors(itemgetter(tasks), self)

    def split(self, chunk_size: int) -> list[TrialBatch]:
        """Split the tasks into consecutive chunks of `chunk_size`. The last chunk may be smaller."""
        return [self.select_tasks(slice(start, start + chunk_size)) for start in range(0, len(self.seeds), chunk_size)]

    def replay(self, learner: Learner[Any]) -> Prediction:
        """Return the policy of `learner`, at its current weights, for every recorded query."""
        embeddings = map_items(learner.embed, self.observations)

        def gather_embeddings(observation_indices: Tensor) -> Tensor:
            return embeddings.index_select(1, observation_indices[0])

        evidence = self.packed_rounds.evidence.with_inputs(gather_embeddings)
        query = self.packed_rounds.query.with_inputs(gather_embeddings)
        policy = learner.unroll(self.seeds, self.packed_rounds._replace(evidence=evidence, query=query))
        return apply_action_mask(policy, self.action_mask)


def get_closed_form_policy(prediction: Prediction) -> Normal | Categorical | None:
    """Return the policy of `prediction` if its KL divergence has a closed form, and otherwise `None`."""
    policy = prediction.policy if isinstance(prediction, Valued) else prediction
    if isinstance(policy, Normal):
        return Normal(*torch.broadcast_tensors(*policy))
    return policy if isinstance(policy, Categorical) else None


def _deduplicate_observations(rounds: list[Round]) -> tuple[Tensor, PackedRounds]:
    """Return the distinct input tensors of `rounds`, concatenated, and the rounds with indices into them as inputs."""
    query_inputs = [round_.query.x for round_ in rounds]
    evidence_inputs = [round_.support.x for round_ in rounds]
    next_inputs = [round_.support.after for round_ in rounds]
    index_ranges: dict[Tensor, range] = {}  # A tensor hashes by identity.
    observation_count = 0
    for x in (*query_inputs, *evidence_inputs, *next_inputs):
        if x not in index_ranges:
            index_ranges[x] = range(observation_count, observation_count + x.shape[1])
            observation_count += x.shape[1]
    observations = torch.cat(list(index_ranges), 1)

    def create_indices(inputs: list[Tensor]) -> Tensor:
        indices = torch.tensor([index for x in inputs for index in index_ranges[x]], dtype=torch.int64)
        return indices.to(observations.device, non_blocking=True).expand(len(observations), -1)

    packed_rounds = PackedRounds.from_rounds(rounds)
    evidence = packed_rounds.evidence._replace(x=create_indices(evidence_inputs), after=create_indices(next_inputs))
    query = packed_rounds.query._replace(x=create_indices(query_inputs))
    return observations, packed_rounds._replace(evidence=evidence, query=query)


def _compute_leave_one_out_mean(returns: Tensor, repeat_count: int) -> Tensor:
    """Return each trial's baseline: the mean return of its task's other trials or, without repeats, of all others."""
    group_size = repeat_count if repeat_count > 1 else len(returns)
    grouped_returns = returns.view(-1, group_size)
    other_return_sums = grouped_returns.sum(1, keepdim=True) - grouped_returns
    return (other_return_sums / max(group_size - 1, 1)).flatten()


def _compute_critic_advantages(rewards: Tensor, mask: Tensor, values: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """Return the advantages under a critic, and its targets, all of shape `task step rollout`.

    The critic predicts returns that are standardized by their mean and standard deviation at each time step.
    """
    returns = compute_returns(rewards, mask, recipe.discount)
    valid_counts = mask.sum((0, 2), keepdim=True).clamp(min=1)
    mean = returns.sum((0, 2), keepdim=True) / valid_counts
    variance = ((returns - mean) * mask).square().sum((0, 2), keepdim=True) / valid_counts
    std = (variance + 0.01 * variance.mean() + 1e-12).sqrt()
    advantages = compute_advantages(rewards, mean + std * values, mask, 0.0, recipe.discount, recipe.smoothing)
    return advantages, values + advantages / std


def _compute_baseline_advantages(
    rewards: Tensor, mask: Tensor, observations: Tensor, spec: Spec, recipe: Recipe
) -> Tensor:
    """Return the advantages under a linear baseline fitted to the task's other rollouts or, if none, to other tasks."""
    task_rollout_count = recipe.repeats * mask.shape[2]
    group_size = recipe.repeats if task_rollout_count > 1 else len(mask)

    def group_trials(tensor: Tensor) -> Tensor:
        return rearrange(tensor, "(group trial) step rollout ... -> group step (trial rollout) ...", trial=group_size)

    returns = compute_returns(rewards, mask, recipe.discount)
    values = compute_linear_baseline(group_trials(observations), group_trials(returns), group_trials(mask), spec.inputs)
    values = rearrange(values, "group step (trial rollout) -> (group trial) step rollout", trial=group_size)
    return compute_advantages(rewards, values, mask, 0.0, recipe.discount, recipe.smoothing)


def find_novel_outcomes(rounds: list[Round]) -> list[Tensor]:
    """Return, for each round, a mask of shape `task item` of the actions that led to a new observation.

    An observation is new if no earlier step of the same task had it.
    """
    outcomes = concatenate_items([round_.support for round_ in rounds])
    hashes = torch.where(outcomes.mask, hash_items(outcomes.after, 2), -1)
    sorted_hashes, order = hashes.sort(dim=1, stable=True)
    is_first_occurrence = sorted_hashes.diff(prepend=sorted_hashes[:, :1] - 1) != 0
    is_novel = torch.zeros_like(outcomes.mask).scatter(1, order, is_first_occurrence) & outcomes.mask
    action_counts = [round_.query.mask.shape[1] for round_ in rounds]
    # The outcomes of the last round's actions are never observed.
    return list(functional.pad(is_novel, (0, action_counts[-1])).split(action_counts, 1))


def compute_trial_advantages(transcript: Transcript, spec: Spec, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """Compute each action's unnormalized advantage, and the critic's target for it.

    The scored rollouts of a trial form one segment, so an action is credited with the rest of its trial. The segment
    ends where the score does, so nothing is bootstrapped. Each batch of adaptation rollouts is a separate segment,
    whose actions all receive the E-MAML term: the advantage of the return that follows it. With `discount` and
    `smoothing` at 1, the resulting gradient is unbiased.

    Returns:
        The advantages and the value targets, each of shape `task item`.
    """
    round_rewards = [round_.key.reward for round_ in transcript.rounds]
    if recipe.novelty:
        novel_masks = find_novel_outcomes(transcript.rounds)
        round_rewards = [
            rewards + recipe.novelty * is_novel for rewards, is_novel in zip(round_rewards, novel_masks, strict=True)
        ]
    scored_start = transcript.adaptation_round_count
    adaptation_segments = [batch for batch in transcript.get_batch_slices() if batch.stop <= scored_start]
    segment_advantages: list[Tensor] = []
    segment_targets: list[Tensor] = []
    later_returns: Tensor | None = None  # task; the weighted return of all later segments
    for segment in [slice(scored_start, None), *reversed(adaptation_segments)]:
        rounds = transcript.rounds[segment]
        rewards = torch.stack(round_rewards[segment], 1)
        mask = torch.stack([round_.query.mask for round_ in rounds], 1)
        segment_weight = 1 if later_returns is None else recipe.practice
        rollout_weights = segment_weight / mask[:, :1].sum(2, keepdim=True).clamp(min=1)

        advantages = value_targets = torch.zeros_like(rewards)
        values = [prediction.value for prediction in transcript.predictions[segment] if isinstance(prediction, Valued)]
        if values:
            advantages, value_targets = _compute_critic_advantages(rewards, mask, torch.stack(values, 1), recipe)
        elif segment_weight:
            observations = torch.stack([round_.query.x for round_ in rounds], 1)
            advantages = _compute_baseline_advantages(rewards, mask, observations, spec, recipe)
        advantages = rollout_weights * advantages

        segment_returns = (rollout_weights * rewards * mask).sum((1, 2))
        if later_returns is None:
            later_returns = segment_returns
        else:
            later_advantages = later_returns - _compute_leave_one_out_mean(later_returns, recipe.repeats)
            advantages = advantages + recipe.credit * later_advantages[:, None, None]
            later_returns = segment_returns + later_returns
        segment_advantages.append((advantages * mask).flatten(1))
        segment_targets.append(value_targets.flatten(1))
    return torch.cat(segment_advantages[::-1], 1), torch.cat(segment_targets[::-1], 1)


@torch.no_grad()
def collect_trials(learner: Learner[Any], episode: Episode, seeds: Tensor, recipe: Recipe) -> TrialBatch:
    """Play `episode`, and record everything that a policy update needs.

    The advantages are scaled to a root mean square of 1. The entropy bonus is then added, as `recipe.entropy` times
    each action's centred negative log-probability.

    Args:
        learner: The policy. It stays in training mode, so that the loss scores the policy that played.
        episode: One trial for each task.
        seeds: The seed of each task's action sampling, of shape `task`.
        recipe: The training options.
    """
    transcript = play(learner, episode, seeds)
    observations, packed_rounds = _deduplicate_observations(transcript.rounds)
    actions = torch.cat([round_.key.y for round_ in transcript.rounds], 1)
    query_masks = [round_.query.mask for round_ in transcript.rounds]
    action_mask = concatenate_action_masks(transcript.action_masks, query_masks)
    prediction = apply_action_mask(concatenate_predictions(transcript.predictions), action_mask)
    log_prob = prediction.log_prob(actions)

    advantages, value_targets = compute_trial_advantages(transcript, learner.spec, recipe)
    mask = packed_rounds.query.mask
    action_count = mask.sum()
    advantages = advantages / ((advantages.square().sum() / action_count).sqrt() + 1e-8)
    mean_log_prob = torch.where(mask, log_prob, 0).sum() / action_count
    advantages -= recipe.entropy * (log_prob - mean_log_prob)
    return TrialBatch(
        seeds=seeds,
        observations=map_items(create_preprocess_function(learner), observations),
        packed_rounds=packed_rounds,
        actions=actions,
        log_prob=log_prob,
        advantages=advantages,
        value_targets=value_targets,
        returns=compute_task_scores(RETURN, transcript),
        action_mask=action_mask,
        policy=get_closed_form_policy(prediction) if recipe.update == "trpo" else None,
    )
