"""Posterior sampling for reinforcement learning (PSRL) in tabular Markov decision processes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import Annotated, NamedTuple

import torch
from gymnasium.spaces import Discrete
from pydantic import Field
from torch import Tensor

from tasksuite.agents.reference.gamma import sample_gamma
from tasksuite.core.rng import Stream
from tasksuite.options import Count
from tasksuite.predictions import Categorical, Prediction
from tasksuite.protocol import Evidence, Learner, Query
from tasksuite.protocol.learner import Requirements
from tasksuite.protocol.priors import MdpPrior, compute_optimal_q_values


class MdpPosterior(NamedTuple):
    """Sufficient statistics. The prior counts as one transition to each state, and one reward at its mean."""

    transition_counts: Tensor  # task state action next_state
    reward_sums: Tensor  # task state action
    stream_keys: Tensor  # task; they seed the samples from this posterior


class PSRLState(NamedTuple):
    posterior: MdpPosterior  # as it was at the start of the current rollouts
    pending_rounds: tuple[Evidence, ...]  # not yet in `posterior`; masked for the tasks that have counted them
    step_index: Tensor  # task; the time step within the current rollouts
    # Maps a rollout's index to its actions, `task step state`. It is lazy: only a query gives the number of rollouts.
    get_policy: Callable[[int], Tensor]


class PSRL(Learner[PSRLState]):
    """Posterior sampling: follows the optimal policy of an MDP sampled for each rollout (Osband et al. 2013).

    Transitions have Dirichlet posteriors, and mean rewards have normal posteriors. Each parallel rollout samples its
    own MDP. With several `samples`, an action's value is its maximum over them, which is optimistic PSRL (Osband and
    Van Roy 2016).

    The prior has the default variance, regardless of the family's `spread`. By default its mean reward is 0, which
    explores less than the true prior and reproduces the returns of Duan et al. 2016.
    """

    @dataclass(frozen=True)
    class Options:
        samples: Count = 1
        """Number of MDPs sampled from the posterior for each rollout. More than 1 gives optimistic PSRL."""
        prior_mean: Annotated[float, Field(ge=-1e6, le=1e6)] = 0.0
        """Prior mean of the rewards. The true value for `tabular-mdp` is 1."""

    requirements = Requirements("a public prior over tabular MDPs", inputs=Discrete, targets=Discrete, prior=MdpPrior)

    def _create_state(
        self, posterior: MdpPosterior, pending_rounds: tuple[Evidence, ...], step_index: Tensor
    ) -> PSRLState:
        return PSRLState(posterior, pending_rounds, step_index, cache(partial(self._sample_policy, posterior)))

    def init(self, seeds: Tensor) -> PSRLState:
        assert isinstance(self.spec.inputs, Discrete) and isinstance(self.spec.targets, Discrete)
        state_count = int(self.spec.inputs.n)
        action_count = int(self.spec.targets.n)
        transition_counts = torch.ones(len(seeds), state_count, action_count, state_count, device=seeds.device)
        reward_sums = torch.full_like(transition_counts[..., 0], self.options.prior_mean)
        prior = MdpPosterior(transition_counts, reward_sums, Stream.of("psrl", seeds).keys)
        return self._create_state(prior, (), torch.zeros_like(seeds))

    def observe(self, state: PSRLState, evidence: Evidence) -> PSRLState:
        has_acted = evidence.mask.any(1)
        has_ended = has_acted & (evidence.done | ~evidence.mask).all(1)  # task; whether all its rollouts have ended
        pending_rounds = (*state.pending_rounds, evidence)
        step_index = torch.where(has_ended, 0, state.step_index + has_acted)
        if not has_ended.any():
            return state._replace(pending_rounds=pending_rounds, step_index=step_index)

        # Update and reseed only the tasks whose rollouts have ended, so that the others keep their policies.
        stream_keys = state.posterior.stream_keys
        stream_keys = torch.where(has_ended, Stream(stream_keys).fork("next").keys, stream_keys)
        posterior = state.posterior._replace(stream_keys=stream_keys)
        remaining_rounds = []
        for pending in pending_rounds:
            posterior = _update_posterior(posterior, pending._replace(mask=pending.mask & has_ended[:, None]))
            remaining_mask = pending.mask & ~has_ended[:, None]
            if remaining_mask.any():
                remaining_rounds.append(pending._replace(mask=remaining_mask))
        return self._create_state(posterior, tuple(remaining_rounds), step_index)

    def predict(self, state: PSRLState, query: Query) -> Prediction:
        # Rollouts are numbered from the last, so that prepending items changes no prediction.
        rollout_indices = reversed(range(query.mask.shape[1]))
        policies = torch.stack([state.get_policy(index) for index in rollout_indices], 1)  # task rollout step state
        step_index = state.step_index.clamp(max=policies.shape[2] - 1)
        actions_by_state = policies.take_along_dim(step_index.view(-1, 1, 1, 1), 2)[:, :, 0]
        current_states = torch.where(query.mask, query.x, 0)
        actions = actions_by_state.gather(2, current_states[..., None])[..., 0]
        return Categorical.from_labels(actions, state.posterior.reward_sums.shape[2])

    def _sample_policy(self, posterior: MdpPosterior, rollout_index: int) -> Tensor:
        """Sample MDPs from `posterior`, and return the policy that is greedy in their maximum optimal Q-values.

        The policy is a table of actions, of shape `task step state`.
        """
        assert isinstance(self.spec.prior, MdpPrior)
        horizon = self.spec.prior.horizon
        sample_streams = Stream(posterior.stream_keys).fork(f"rollout {rollout_index}").each(self.options.samples)
        mdps = (_sample_mdp(posterior, Stream(keys)) for keys in sample_streams.keys.unbind(1))
        q_values = (compute_optimal_q_values(rewards, transitions, horizon) for rewards, transitions in mdps)
        return reduce(torch.maximum, q_values).argmax(-1)


def _update_posterior(posterior: MdpPosterior, evidence: Evidence) -> MdpPosterior:
    """Add the valid transitions and rewards of `evidence` to the statistics."""
    _, state_count, action_count = posterior.reward_sums.shape
    mask = evidence.mask
    pair_indices = torch.where(mask, evidence.x * action_count + evidence.y, 0)
    transition_indices = pair_indices * state_count + torch.where(mask, evidence.after, 0)
    rewards = torch.where(mask, evidence.reward, 0)
    transition_counts = posterior.transition_counts.flatten(1).scatter_add(1, transition_indices, mask.float())
    reward_sums = posterior.reward_sums.flatten(1).scatter_add(1, pair_indices, rewards.float())
    return posterior._replace(
        transition_counts=transition_counts.view_as(posterior.transition_counts),
        reward_sums=reward_sums.view_as(posterior.reward_sums),
    )


def _sample_mdp(posterior: MdpPosterior, stream: Stream) -> tuple[Tensor, Tensor]:
    """Sample one MDP per task from `posterior`.

    Returns:
        The mean rewards, of shape `task state action`, and the transition probabilities, of shape
        `task state action next_state`.
    """
    _, state_count, action_count = posterior.reward_sums.shape
    pair_stream = stream.each(state_count).each(action_count)
    # The prior contributes `state_count` transitions, but only one reward.
    reward_counts = posterior.transition_counts.sum(-1) - (state_count - 1)
    mean_rewards = posterior.reward_sums / reward_counts + pair_stream.normal().float() * reward_counts.rsqrt()
    gamma_samples = sample_gamma(posterior.transition_counts, pair_stream.each(state_count))
    return mean_rewards, gamma_samples / gamma_samples.sum(-1, keepdim=True)
