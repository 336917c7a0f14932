"""How a learner is trained on one family: on labels, on label selection, or on rewards.

A trainer has one strategy for each member of its mixture.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.core.option_usage import Unused, Usage
from tasksuite.protocol import Family, get_capability
from tasksuite.protocol.learner_capabilities import get_picker, has_second_derivatives
from tasksuite.protocol.runner import map_items
from tasksuite.rl.trial import Trial
from tasksuite.runs import factory
from tasksuite.runs.episode_validation import validate_episodes
from tasksuite.runs.factory import AnyLearner
from tasksuite.runs.memory_limits import count_episode_items, validate_episode_size
from tasksuite.scoring.scorer import use_eval_mode
from tasksuite.spaces import NO_INPUT
from tasksuite.training import policy_updates
from tasksuite.training.batch_source import BatchSource
from tasksuite.training.cells import build_training_cells, find_unused_sizes, remove_label_selection
from tasksuite.training.gradients import GradientFunction
from tasksuite.training.memory import validate_step_memory
from tasksuite.training.objective import has_embedding, list_trainable_parameters
from tasksuite.training.optimizer import Loss, Optimizer
from tasksuite.training.recipe import REWARD_OPTIONS, UPDATE_OPTIONS, Recipe
from tasksuite.training.rollout_buffer import TrialBatch, collect_trials
from tasksuite.training.step_keys import generate_step_keys
from tasksuite.training.torch_optim import BUILT_IN_OPTIMIZERS
from tasksuite.wrappers.active import ActiveWrapper, LabelSelectionEpisode
from tasksuite.wrappers.chain import get_family_options, get_wrapper_options


class Strategy(ABC):
    """Computes the training gradient of one learner on one family.

    Args:
        family: The family to train on.
        learner: The learner for that family's spaces, on `device`.
        recipe: The training options for that family.
        device: The training device.
        is_in_mixture: Whether the trainer sums this gradient with others', and so never calls `update_weights`.

    Attributes:
        cells: The family at each training size, in the order in which steps use them.
        excluded_classes: The training classes that are too small for a cell, with their item counts.
        parameters: The learner's trainable parameters, in the order of the flat gradient.

    Raises:
        UsageError: If the family cannot provide training episodes at the recipe's sizes, or the learner rejects them.
    """

    def __init__(
        self, family: Family, learner: AnyLearner, recipe: Recipe, device: torch.device, is_in_mixture: bool
    ) -> None:
        self.family = family
        self.learner = learner
        self.recipe = recipe
        self.device = device
        self.is_in_mixture = is_in_mixture
        self.cells = build_training_cells(family, recipe, learner)
        self.excluded_classes: dict[str, int] = {}
        for cell in self.cells:
            validate_episode_size(cell)
            self.excluded_classes |= cell.validate_split("train")
            factory.validate_ways(learner, cell)
        validate_episodes(self.cells[0], "train")
        self.parameters = list_trainable_parameters(learner)

    @property
    def needs_second_derivatives(self) -> bool:
        """Whether the update rule differentiates the learner's predictions twice."""
        return False

    def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
        """Yield the `train` options that have no effect on this family. See `tasksuite.core.option_usage`."""
        yield from find_unused_sizes(self.family)
        if all(parameter.ndim < 2 for parameter in self.parameters):
            yield Unused("weight_decay", reason="it applies to weight matrices, and this learner trains none")
        if self.recipe.optimiser not in BUILT_IN_OPTIMIZERS:
            yield Unused("weight_decay", reason="a torch.optim optimizer has its own, as in AdamW(weight_decay=0.1)")
        if self.recipe.early_stopping is None:
            yield Unused("min_delta", reason="it applies to train.early_stopping, which is not set")
        if not self.recipe.entropy:
            yield Unused("fade", reason="it reduces train.entropy, which is 0")

    @abstractmethod
    def compute_gradient(self, step: int) -> Tensor:
        """Return the flat gradient (see `compute_flat_gradient`) on the tasks of training step `step`."""

    def update_weights(self, optimizer: Optimizer, step: int) -> Loss:
        """Take training step `step` on this family alone, and return its loss."""
        return optimizer.clip_and_step(self.compute_gradient(step), step)

    def _compute_policy_gradient(self, policy: AnyLearner, trials: TrialBatch) -> Tensor:
        """Return a flat gradient whose loss is the negative mean return, or NaN if the surrogate loss is NaN."""
        flat_gradient = policy_updates.compute_ppo_gradient(policy, self.parameters, trials, self.recipe)
        flat_gradient[-1] += -trials.returns.mean() - flat_gradient[-1].nan_to_num()
        return flat_gradient


def _resolve_precision(learner: AnyLearner, recipe: Recipe) -> Recipe:
    """Return `recipe`, with `precision` reset to float32 if `learner` has no `embed` network to which it applies."""
    return recipe if has_embedding(learner) else replace(recipe, precision="float32")


def _schedule_bonuses(recipe: Recipe, step: int) -> Recipe:
    """Return `recipe` with the entropy and novelty bonuses that apply at `step`."""
    progress = step / recipe.steps
    entropy = recipe.entropy * (1 - recipe.fade * progress)
    novelty = recipe.novelty * min(1, 2 * progress)
    return replace(recipe, entropy=entropy, novelty=novelty)


class SupervisedStrategy(Strategy):
    """Minimizes the learner's training loss on episodes with labels.

    Attributes:
        batch_source: Samples each step's batch.
        gradient_function: Maps a batch to its flat gradient.
        is_compilable: Whether that gradient may be traced or compiled.
    """

    def __init__(
        self, family: Family, learner: AnyLearner, recipe: Recipe, device: torch.device, is_in_mixture: bool
    ) -> None:
        self.batch_source = BatchSource(family, learner, recipe, device)
        super().__init__(family, learner, recipe, device, is_in_mixture)
        recipe = _resolve_precision(learner, recipe)
        if device.type == "cpu":
            largest_index = max(range(len(self.cells)), key=lambda index: count_episode_items(self.cells[index]))
            sample_batch = partial(self.batch_source.get_batch, largest_index)
            validate_step_memory(learner, self.cells[largest_index], recipe, sample_batch)
        self.gradient_function = GradientFunction(learner, recipe)
        has_fixed_sizes = family.size[1] is not None  # Otherwise each step would need a new graph.
        self.is_compilable = self.gradient_function.is_compilable and has_fixed_sizes
        self._graph_count: int | None = None

    def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
        yield Unused(*REWARD_OPTIONS, reason="it applies only to rewards, and this family has labels")
        yield from self.batch_source.find_unused_options(usage)
        if self.recipe.precision != "float32" and not has_embedding(self.learner):
            yield Unused("precision", reason="this learner has no network that embeds each item once")
        if self.recipe.compile is True and not self.is_compilable:
            yield Unused("compile", reason="this learner's gradient on this family cannot be compiled")

    def plan_graphs(self) -> int:
        """Assign the training sizes to padding buckets, once, and return the number of graphs to compile."""
        if len(self.cells) == 1:
            return 1
        if self._graph_count is None:
            batches = map(self.batch_source.get_batch, range(len(self.cells)))
            self._graph_count = self.gradient_function.plan_buckets(batches)
        return self._graph_count

    def compute_gradient(self, step: int) -> Tensor:
        return self.gradient_function(self.batch_source.get_batch(step))


class LabelSelectionStrategy(Strategy):
    """Trains an active learner: its classifier on all candidates' labels, and its `picker` by policy gradient."""

    def __init__(
        self, family: Family, learner: AnyLearner, recipe: Recipe, device: torch.device, is_in_mixture: bool
    ) -> None:
        super().__init__(family, learner, recipe, device, is_in_mixture)
        if recipe.tasks < 2:
            raise UsageError(
                "To learn label selection, train.tasks must be at least 2, to compute the leave-one-out baseline; "
                f"got {recipe.tasks}."
            )
        picker = get_picker(learner)
        assert picker is not None
        self._picker = picker
        fully_labelled = remove_label_selection(family).with_size(shots=get_wrapper_options(family).active)
        self._batch_source = BatchSource(fully_labelled, learner, replace(recipe, shots=()), device)
        self._classifier_gradient: GradientFunction | None = None
        if len(self.parameters) > len(list(picker.parameters())):
            self._classifier_gradient = GradientFunction(learner, _resolve_precision(learner, recipe))

    def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
        yield Unused(*UPDATE_OPTIONS, reason="the selection policy takes one plain policy-gradient step for each batch")
        yield Unused(
            "practice", "credit", "repeats", reason="active episodes have no adaptation rollouts or repeated tasks"
        )
        yield from self._batch_source.find_unused_options(usage)
        if self.recipe.compile is True:
            yield Unused("compile", reason="the gradient of a label selection policy cannot be compiled")
        if self._classifier_gradient is None:
            yield Unused("memory", "precision", reason="it applies to the classifier, which has nothing to train")

    def _get_label_budget(self, step: int, ways: int) -> int:
        """Return the number of labels that the active learner may request in a `ways`-way episode of `step`."""
        cell = self.cells[step % len(self.cells)].with_size(ways=ways)
        wrapper = get_capability(cell, ActiveWrapper)
        assert wrapper is not None
        if not wrapper.budget:
            raise UsageError(
                "The label budget of active learning is 0. With no shots there is nothing to pick. Raise the shots, "
                "or set family.budget."
            )
        return wrapper.budget

    def compute_gradient(self, step: int) -> Tensor:
        """Return the policy gradient of the label-selection policy, plus the classifier's gradient if it is trained."""
        learner = self.learner
        batch = self._batch_source.get_batch(step)
        candidates = batch.rounds[0]
        budget = self._get_label_budget(step, ways=candidates.query.ways.shape[1])
        with use_eval_mode(learner):
            embed = learner.embed(batch.items[0]).__getitem__ if batch.items else partial(map_items, learner.embed)
            episode = LabelSelectionEpisode(learner, candidates.with_inputs(embed), budget, batch.seeds, training=True)
            trials = collect_trials(self._picker, episode, batch.seeds, _schedule_bonuses(self.recipe, step))
        flat_gradient = self._compute_policy_gradient(self._picker, trials)
        if self._classifier_gradient is None:
            return flat_gradient
        return flat_gradient + self._classifier_gradient(batch)


class ReinforcementStrategy(Strategy):
    """Maximizes the return by PPO or TRPO, or in a mixture by the plain policy gradient.

    The reported loss is the negative mean return of the step's trials.
    """

    def __init__(
        self, family: Family, learner: AnyLearner, recipe: Recipe, device: torch.device, is_in_mixture: bool
    ) -> None:
        if recipe.tasks < 2:
            raise UsageError(
                "With rewards, train.tasks must be at least 2, to compute the leave-one-out baseline; "
                f"got {recipe.tasks}."
            )
        if recipe.update == "trpo" and not has_second_derivatives(learner):
            raise UsageError(
                f"TRPO needs second derivatives, which {type(learner).__name__} lacks. Use train.update=ppo."
            )
        if recipe.tasks % recipe.repeats:
            raise UsageError(f"train.tasks ({recipe.tasks}) must be a multiple of train.repeats ({recipe.repeats}).")
        super().__init__(family, learner, recipe, device, is_in_mixture)

    @property
    def needs_second_derivatives(self) -> bool:
        return self.recipe.update == "trpo" and not self.is_in_mixture

    def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
        recipe = self.recipe
        yield Unused("augment", reason="it applies only to labelled examples")
        yield Unused("memory", reason="it applies only to labelled examples. With rewards, lower train.chunk")
        if recipe.precision != "float32":
            yield Unused("precision", reason="rewards are learned in float32, so that a replay reproduces the policy")
        if recipe.compile is True:
            yield Unused("compile", reason="a policy gradient cannot be compiled")
        if get_family_options(self.family).get("updates") == 0:
            yield Unused("practice", "credit", reason="it applies to adaptation rollouts, and family.updates is 0")
        if self.family.spec.inputs == NO_INPUT:
            yield Unused("novelty", reason="it rewards new observations, and this family has no observations")
        if "critic" in usage.option_names and not self._has_critic():
            yield Unused("critic", reason="this learner has no critic")
        if self.is_in_mixture:
            yield Unused(*UPDATE_OPTIONS, reason="a mixture takes one plain policy-gradient step for each batch")
        else:
            yield from policy_updates.find_unused_update_options(recipe)

    def _has_critic(self) -> bool:
        """Return whether the learner predicts values, by playing one batch and checking for nonzero value targets."""
        with use_eval_mode(self.learner):
            return bool(self.play_trials(0).value_targets.any())

    def play_trials(self, step: int) -> TrialBatch:
        """Play the tasks of training step `step` with the learner's current weights."""
        recipe = self.recipe
        cell = self.cells[step % len(self.cells)]
        task_indices = generate_step_keys("tasks", recipe.seed, step, recipe.tasks // recipe.repeats)
        episode = cell.episodes("train", task_indices.repeat_interleave(recipe.repeats))
        seeds = generate_step_keys("seeds", recipe.seed, step, recipe.tasks, self.device)
        if isinstance(episode, Trial) and not seeds.is_cpu:
            episode.device = self.device
        return collect_trials(self.learner, episode, seeds, _schedule_bonuses(recipe, step))

    def compute_gradient(self, step: int) -> Tensor:
        return self._compute_policy_gradient(self.learner, self.play_trials(step))

    def update_weights(self, optimizer: Optimizer, step: int) -> Loss:
        trials = self.play_trials(step)
        loss = -float(trials.returns.mean())
        if self.recipe.update == "trpo":
            policy_updates.update_with_trpo(self.learner, self.parameters, trials, self.recipe, step)
            return loss
        ppo_loss = policy_updates.update_with_ppo(self.learner, self.parameters, trials, self.recipe, step, optimizer)
        return loss + 0 * ppo_loss  # Propagates a NaN without synchronizing with a GPU.


def create_strategy(
    family: Family, learner: AnyLearner, recipe: Recipe, device: torch.device, is_in_mixture: bool
) -> Strategy:
    """Create the strategy that suits the learner and the feedback of `family`. See `Strategy` for the arguments."""
    if family.spec.feedback == "rewards":
        return ReinforcementStrategy(family, learner, recipe, device, is_in_mixture)
    if get_picker(learner) is not None:
        return LabelSelectionStrategy(family, learner, recipe, device, is_in_mixture)
    return SupervisedStrategy(family, learner, recipe, device, is_in_mixture)
