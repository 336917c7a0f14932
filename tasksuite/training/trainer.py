"""Builds a learner and its optimizer from a recipe, and takes one training step at a time."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from tasksuite.core.allocator import retain_freed_memory
from tasksuite.core.errors import UsageError, require_extra
from tasksuite.core.option_usage import Diagnostics, Usage, inspect_options, prefix_diagnostics, refuse_unused_options
from tasksuite.core.torch_compat import foreach_add_
from tasksuite.nn.feature_versions import use_stored_version
from tasksuite.nn.parameters import has_trainable_parameters
from tasksuite.options import parse_sizes, replace_options
from tasksuite.protocol import Family, get_base_family
from tasksuite.protocol.learner_capabilities import set_training_progress, validate_training
from tasksuite.runs import factory, models
from tasksuite.runs.config import resolve_experiment
from tasksuite.runs.factory import LearnerArgument
from tasksuite.runs.learner_probe import probe_learner
from tasksuite.runs.mixture import Mixture
from tasksuite.runs.records import RECORD_FILE, CodePaths, GradientMode
from tasksuite.runs.unused_options import inspect_members, inspect_mixture, inspect_model
from tasksuite.training import distributed, format_1
from tasksuite.training.objective import list_trainable_parameters
from tasksuite.training.optimizer import Loss, create_optimizer
from tasksuite.training.planning import OptionGroups, plan_training
from tasksuite.training.recipe import Recipe
from tasksuite.training.strategies import SupervisedStrategy, create_strategy
from tasksuite.training.warm_start import WarmStart, load_warm_start

# Compiling a graph breaks even after about this many eager steps, plus this many more seconds of eager training. The
# steps account for large networks, which compile slower and gain less. Tracing breaks even after the steps alone.
BREAK_EVEN_STEPS = 400
BREAK_EVEN_SECONDS = 40.0
_TIMING_REPEAT_COUNT = 3


def _select_feature_version(warm_start: WarmStart | None, is_format_1: bool) -> AbstractContextManager[None]:
    """Return a context in which a pretrained backbone computes the features of the resumed or warm-start run.

    The version is that of the backbone's feature extraction, which is stored with a run's weights.
    """
    if warm_start:
        return use_stored_version(warm_start.run.learner.state_dict())
    return use_stored_version({}) if is_format_1 else nullcontext()


def _validate_train_splits(mixture: Mixture) -> None:
    for label, family in mixture.families.items():
        if "train" not in family.splits:
            raise UsageError(f"{label} has no train split. Train on another family, and test on {label}.")


class Trainer:
    """A learner with its optimizer, for writing your own training loop. `train` adds validation and checkpoints.

    On a mixture, a step takes one batch from every family, scales each gradient to norm 1, and sums them by the
    families' weights. No family therefore dominates through the units of its loss.

    Args:
        family: A family, a name, a path, or several names joined by `+`.
        learner: A registered name, a `file.py:Name` or a class.
        options: `family.KEY`, `learner.KEY` and `train.KEY` options, which override the default recipe.
        code: The Python files that the run in `train.start` is allowed to execute.
        out: The directory of a run that will be resumed. It is only read.
        check_options: Whether to reject options that have no effect.
        probe: Whether to test a user's network first, and repair or reject it.

    Attributes:
        config: The resolved families, learner class and user options.
        learner: The model being trained. For a mixture of different spaces, it holds one learner for each.
        recipe: The `train` options. For a mixture, those of its first member.
        device: The training device.
        strategies: For each member of the mixture, the object that computes its gradient.
        mixture_weights: The weight of each member. They sum to 1.
        optimizer: The optimizer.
        steps: The number of steps taken so far.
        unused_options: The options that the user set and that have no effect, with the reasons.
        source_history: The families on which the backbone was trained before, through `train.start`.
        record_history: The records of those runs.

    Raises:
        UsageError: If a name or option is invalid, or the learner cannot be trained on the family.
    """

    def __init__(
        self,
        family: Any,
        learner: LearnerArgument,
        options: Mapping[str, Any] | None = None,
        code: CodePaths = (),
        out: Path | None = None,
        *,
        check_options: bool = True,
        probe: bool = True,
    ) -> None:
        retain_freed_memory()
        format_1_record = format_1.read_format_1_record(out)
        config = resolve_experiment(family, learner, options, code)
        if format_1_record is not None:
            config = format_1.apply_format_1_defaults(config, format_1_record)
        self.config = config
        mixture = config.mixture
        _validate_train_splits(mixture)

        groups = config.get_option_groups()
        warm_start = load_warm_start(config, out)
        if warm_start:
            groups["learner"] = (
                warm_start.get_backbone_options(config.learner.learner_class.Options) | groups["learner"]
            )
        recipes, learner_options = plan_training(mixture, config.learner, groups)
        self.recipe = recipes[0]
        if self.recipe.tensorboard:
            require_extra("tensorboard", "tensorboard", "train.tensorboard")
        self.device = distributed.join_process_group(factory.resolve_device(self.recipe.device))

        with _select_feature_version(warm_start, is_format_1=format_1_record is not None):
            self.learner = models.build_model(config.learner, mixture, learner_options, self.recipe.seed)
        if warm_start:
            warm_start.load_backbone(self.learner, mixture, self.recipe.frozen)
        elif self.recipe.frozen:
            raise UsageError("train.frozen would keep a random backbone. Name a trained run in train.start.")
        self.source_history = warm_start.source_history if warm_start else ()
        self.record_history = warm_start.record_history if warm_start else []
        self._validate_trainable(groups["learner"])
        for member in mixture.members:
            validate_training(models.get_learner(self.learner, member))
        self.learner.to(self.device).train()

        self.strategies = [
            create_strategy(member, models.get_learner(self.learner, member), recipe, self.device, mixture.is_mixed)
            for member, recipe in zip(mixture.members, recipes, strict=True)
        ]
        self.mixture_weights = [weight / sum(mixture.weights) for weight in mixture.weights]
        if probe:
            self.run_probes()
        self.unused_options = self._inspect_options(groups)
        is_resumed = out is not None and (out / RECORD_FILE).exists()  # Its options must then equal the stored ones.
        if check_options and not is_resumed:
            refuse_unused_options(self.unused_options)

        self._compilable_strategies = [
            strategy
            for strategy in self.strategies
            if isinstance(strategy, SupervisedStrategy) and strategy.is_compilable
        ]
        if self.recipe.compile is True:
            self.mode = "compiled"
        self._parameters = list_trainable_parameters(self.learner)
        self.optimizer = create_optimizer(self.learner, self._parameters, self.recipe)
        self.steps = 0

    @property
    def mixture(self) -> Mixture:
        """The training families. A single family is a mixture of one."""
        return self.config.mixture

    @property
    def family(self) -> Family | Mixture:
        """The training family, or the mixture if there are several."""
        return self.mixture.unwrap()

    def _validate_trainable(self, learner_options: Mapping[str, Any]) -> None:
        if has_trainable_parameters(self.learner):
            return
        name = self.config.learner.label
        if self.recipe.frozen:
            raise UsageError(f"{name} learns only its backbone, so train.frozen leaves it nothing to learn.")
        flags = "".join(f" --set learner.{key}={value}" for key, value in learner_options.items())
        raise UsageError(
            f"{name} has nothing to train. Evaluate it directly: tasksuite eval {name} --family NAME{flags}"
        )

    def run_probes(self) -> None:
        """Test the user's code in the learner, and repair it where possible. See `probe_learner`.

        Raises:
            UsageError: If the code cannot be trained correctly.
        """
        for strategy in self.strategies:
            probe_learner(
                strategy.learner, strategy.family, training=True, second_order=strategy.needs_second_derivatives
            )

    def _inspect_options(self, groups: OptionGroups) -> Diagnostics:
        """Find the options that the user set and that have no effect on any member of the mixture."""
        strategies = {id(strategy.family): strategy for strategy in self.strategies}

        def inspect_train_option(family: Family, option: dict[str, Any]) -> Diagnostics:
            return inspect_options(strategies[id(family)], replace_options(Recipe(), option, "train"), option, Usage())

        def inspect_family_option(family: Family, option: dict[str, Any]) -> Diagnostics:
            names = option.keys() & {"train_tasks"}
            return inspect_options(strategies[id(family)], get_base_family(family), names, Usage())

        train_options = dict(groups["train"])
        for key in {"ways", "shots"}.intersection(train_options, groups["family"]):
            # `train(ways=5)` sets both keys, and has an effect through the family's.
            if train_options[key] == parse_sizes(groups["family"][key]):
                del train_options[key]
        mixture = self.mixture
        diagnostics = inspect_mixture(mixture, groups["family"], Usage())
        diagnostics |= prefix_diagnostics("family", inspect_members(mixture, groups["family"], inspect_family_option))
        diagnostics |= inspect_model(self.learner, mixture, groups["learner"], Usage())
        diagnostics |= prefix_diagnostics("train", inspect_members(mixture, train_options, inspect_train_option))
        return diagnostics

    @property
    def mode(self) -> GradientMode:
        """How the gradient is computed: `eager`, `traced` or `compiled`. It stays `eager` if it cannot be traced."""
        return next((strategy.gradient_function.mode for strategy in self._compilable_strategies), "eager")

    @mode.setter
    def mode(self, mode: GradientMode) -> None:
        for strategy in self._compilable_strategies:
            strategy.gradient_function.mode = mode
            if mode == "compiled":
                strategy.plan_graphs()

    def choose_mode(self) -> None:
        """Under `train.compile=auto`, time the eager gradient and set `mode` to the fastest for this run's length.

        No weight changes.
        """
        strategies = self._compilable_strategies
        if self.recipe.compile != "auto" or not strategies or self.recipe.steps <= BREAK_EVEN_STEPS:
            return
        steps_per_graph = self.recipe.steps / max(strategy.plan_graphs() for strategy in strategies)
        seconds_per_step = distributed.broadcast_value(self._time_gradient())
        seconds_after_break_even = seconds_per_step * (steps_per_graph - BREAK_EVEN_STEPS)
        # An unrolled recurrent graph takes many minutes to compile.
        is_recurrent = any(strategy.gradient_function.is_recurrent for strategy in strategies)
        if not is_recurrent and seconds_after_break_even > BREAK_EVEN_SECONDS:
            self.mode = "compiled"
        elif self.recipe.steps > BREAK_EVEN_STEPS * max(len(strategy.cells) for strategy in strategies):
            self.mode = "traced"

    def _time_gradient(self) -> float:
        """Return the seconds that one gradient takes, as a mean over the compilable strategies."""
        strategies = self._compilable_strategies
        batches = [strategy.batch_source.get_batch(0) for strategy in strategies]
        durations = []
        with torch.random.fork_rng(devices=[]):
            for _ in range(_TIMING_REPEAT_COUNT):
                start_time = perf_counter()
                for strategy, batch in zip(strategies, batches, strict=True):
                    float(strategy.gradient_function(batch)[-1])  # Reading the loss waits for a GPU.
                durations.append(perf_counter() - start_time)
        return min(durations) / len(strategies)

    def _compute_mixture_gradient(self) -> Tensor:
        """Return a flat gradient: the weighted sum of the members' normalized gradients, and of their losses."""
        sizes = [parameter.numel() for parameter in self._parameters]
        total = self._parameters[0].new_zeros(sum(sizes) + 1)
        total_views = dict(zip(self._parameters, total[:-1].split(sizes), strict=True))
        for strategy, weight in zip(self.strategies, self.mixture_weights, strict=True):
            flat_gradient = strategy.compute_gradient(self.steps)
            gradient = flat_gradient[:-1]
            scaled_gradient = gradient * (weight / torch.linalg.vector_norm(gradient).clamp(min=1e-12))
            foreach_add_(
                [total_views[parameter] for parameter in strategy.parameters],
                scaled_gradient.split([parameter.numel() for parameter in strategy.parameters]),
            )
            total[-1] += weight * flat_gradient[-1]
        return total

    def step(self) -> Loss:
        """Update the weights from one batch of tasks.

        Returns:
            The batch's loss; with rewards, its negative mean return. On a GPU it may be a scalar tensor, as reading
            the value would synchronize with the host.

        Raises:
            DivergedError: On the CPU, before any weight changes, if the loss or its gradient is not finite.
        """
        for strategy in self.strategies:
            set_training_progress(strategy.learner, self.steps / self.recipe.steps)
        if len(self.strategies) == 1:
            loss = self.strategies[0].update_weights(self.optimizer, self.steps)
        else:
            loss = self.optimizer.clip_and_step(self._compute_mixture_gradient(), self.steps)
        self.optimizer.schedule.advance_step()
        self.steps += 1
        return loss

    def get_state_tensors(self) -> dict[str, Tensor]:
        """Return the learner's and the optimizer's tensors, not copies.

        With `steps` and `optimizer.schedule.state_dict()`, they suffice to resume.
        """
        states = {"learner": self.learner.state_dict(), "optimiser": self.optimizer.state}
        return {f"{prefix}.{name}": tensor for prefix, state in states.items() for name, tensor in state.items()}
