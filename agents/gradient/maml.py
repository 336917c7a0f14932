"""Model-agnostic meta-learning (MAML). `MAML._run_inner_loop` is the paper's algorithm."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from math import isqrt
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tasksuite.agents.gradient.inner_batches import (
    BatchCollector,
    EvidenceBuffer,
    PolicyGradientBatches,
    SupervisedBatches,
)
from tasksuite.agents.gradient.kernels import UnfusedKernelMode
from tasksuite.agents.gradient.maml_options import MAMLOptions, find_unused_maml_options
from tasksuite.agents.gradient.task_map import Weights
from tasksuite.agents.gradient.task_network import TaskNetwork
from tasksuite.agents.networks.encoders import create_encoder
from tasksuite.agents.networks.heads import NETWORK_REQUIREMENTS, head_for
from tasksuite.agents.networks.pretrained import ResidualAdapter
from tasksuite.core import registry
from tasksuite.core.errors import UsageError
from tasksuite.core.option_usage import Unused, Usage
from tasksuite.nn.backbone_profile import get_profiles
from tasksuite.nn.checkpointing import run_checkpointed
from tasksuite.nn.parameters import has_trainable_parameters
from tasksuite.predictions import Prediction, compute_weighted_nll, concatenate_predictions
from tasksuite.protocol import Evidence, Learner, PackedRounds, Query, Spec, concatenate_items
from tasksuite.protocol.learner import LearnerTraits


class MAMLState(NamedTuple):
    """What MAML knows about a batch of tasks."""

    weights: Weights  # task ...; only those that have been adapted
    context: tuple[Evidence, ...] = ()  # the batches so far, if batch norm needs their statistics
    buffer: EvidenceBuffer = EvidenceBuffer()
    step_weights: tuple[Weights, ...] | None = None  # after each step on the last batch, if they are recorded


def _clip_gradients(gradients: Weights, max_norm: float) -> Weights:
    squared_norm = torch.stack([gradient.square().sum() for gradient in gradients.values()]).sum()
    scale = (squared_norm / max_norm**2).clamp(min=1).rsqrt()
    return {name: gradient * scale for name, gradient in gradients.items()}


def _describe_result(result: object) -> str:
    """Describe what an overridden method returned, for an error message."""
    if isinstance(result, Tensor):
        return f"a tensor of shape {list(result.shape)}"
    if isinstance(result, tuple | list):
        return f"({', '.join(type(element).__name__ for element in result)})"
    return type(result).__name__


class MAML(Learner[MAMLState]):
    """Learns initial weights from which a few gradient steps fit a task (Finn et al. 2017).

    The inner loss is `-sum(w * log_prob(y))`, divided by the number of items per class as in the authors' code. With
    labels, `w` is 1 and it adapts to each round. With rewards, `w` is an action's advantage under a linear baseline of
    the task, and it adapts when a batch of rollouts is complete. With `inner_loss="learned"` it is Meta PixelCNN (Reed
    et al. 2018).

    Departures from the paper:

    - In classification the head starts each task at zero, so one model takes any number of ways. `head="learned"` is
      the paper's head, for up to `max_ways`. The recipe for `control` has a zero head too.
    - Batch norm takes its statistics from the support. `transductive=True` lets the queries supply their own, as in
      the paper. Its scale and shift adapt with the other weights.
    - A frozen pretrained backbone is followed by a small residual layer, which is meta-learned and adapted instead.
    - Each rollout's baseline is fitted to the task's other rollouts, earlier batches included, and bootstraps on
      truncation. A meta-learned offset is added to the advantages, so that a single rollout gives a gradient too.
    - With `by_cost`, which the recipe for `navigation` sets, a step is proportional to the absolute mean reward. The
      gradient of a distance gives only its direction, so otherwise every goal gets a step of the same length.

    A variant overrides any of `should_adapt`, `initialize_task_weights`, `compute_inner_loss`, `get_learning_rate`,
    `update_weights`, `get_step_parameters` and `training_loss`. All but the last see one task, so their tensors have no
    task axis. Weights are named as in `self.network`, with the prefix `encoder.` or `head.`.

    Raises:
        UsageError: If `should_adapt` leaves nothing to adapt, or excludes a head that starts at zero. During
            adaptation, if `compute_inner_loss` does not return a scalar tensor, or `update_weights` a pair of dicts.
    """

    Options = MAMLOptions  # type: ignore[assignment]
    options: MAMLOptions
    requirements = NETWORK_REQUIREMENTS
    traits = LearnerTraits(is_compilable=True)
    pads = True
    steps_option = "test_steps"

    def __init__(self, spec: Spec, options: MAMLOptions) -> None:
        super().__init__(spec, options)
        encoder, feature_count = create_encoder(spec.inputs, options.backbone, options.finetune)
        if registry.is_pretrained_name(options.backbone) and not options.finetune:
            encoder = nn.Sequential(encoder, ResidualAdapter(feature_count))
        output_ways = options.max_ways if options.head == "learned" else 1
        head = head_for(spec.targets, options.get_head_shape(feature_count, output_ways))
        self.network = TaskNetwork(self.select_inner_encoder(encoder), head, options.transductive)
        self.critic = head.create_learned_loss() if options.inner_loss == "learned" else None
        self._configure_head()
        self._validate_adapted_weights()
        self._update_backbone_profiles()
        self.transductive = self.transductive and self._can_be_transductive()
        self._batch_collector: BatchCollector = SupervisedBatches()
        self.offset: nn.Parameter | None = None
        if spec.feedback == "rewards":
            self._batch_collector = PolicyGradientBatches(spec.inputs, options)
            # The offset acts only through the inner gradient, so a first-order learner cannot train it.
            self.offset = nn.Parameter(torch.tensor(0.0), requires_grad=not options.first_order)

    # The inner loop, for one task.

    def _run_inner_loop(
        self, steps: range, adapted_weights: Weights, optimizer_state: Weights, batch: Evidence
    ) -> tuple[Weights, Weights]:
        """Return one task's adapted weights and the optimizer's state, after `steps` on `batch`."""
        items_per_way = (batch.mask.sum().to(batch.reward.dtype) / batch.ways.sum().clamp(min=1)).clamp(min=1)

        def compute_loss(step_parameters: Weights, weights: Weights) -> Tensor:
            prediction = self.network.call_with_weights(step_parameters | weights, batch.x, batch.mask, batch.ways)
            loss = self.compute_inner_loss(prediction, batch, weights)
            if not isinstance(loss, Tensor) or loss.ndim:
                raise UsageError(
                    f"{type(self).__name__}.compute_inner_loss must return a scalar tensor, the sum of the losses of "
                    f"the items within batch.mask; got {_describe_result(loss)}."
                )
            return loss / items_per_way

        initial_weights = self.get_initial_weights()
        zero_head = self._create_zero_head(len(batch.ways))
        adapted_weights = adapted_weights or self.initialize_task_weights(batch)
        for step in steps:
            # No gradient passes through a head of zeros, so the first step differentiates the head alone.
            weights = zero_head if zero_head and not adapted_weights else initial_weights | adapted_weights
            compute_step_loss = partial(compute_loss, self._get_valid_step_parameters(step))
            with torch.no_grad() if self.options.first_order else nullcontext():
                gradients, loss = self.network.mapper.compute_gradients(compute_step_loss, weights)
            if self.options.inner_clip:
                gradients = _clip_gradients(gradients, self.options.inner_clip)
            match self.update_weights(weights, gradients, loss, step, optimizer_state):
                case (dict(), dict()) as result:
                    adapted_weights, optimizer_state = result
                case result:
                    raise UsageError(
                        f"{type(self).__name__}.update_weights must return (new_weights, optimizer_state), two dicts "
                        f"of tensors; got {_describe_result(result)}. Without state, return (new_weights, {{}})."
                    )
        return adapted_weights, optimizer_state

    def should_adapt(self, name: str) -> bool:
        """Return whether the inner loop updates the trainable parameter `name`. The default is all of them.

        The others are still meta-learned. `MAML.__init__` calls this, so it may read `self.options` and `self.spec`.
        """
        return True

    def initialize_task_weights(self, batch: Evidence) -> Weights:
        """Return the weights that start from a function of the task's first `batch`. The default is none.

        A result that is not empty must include the output layer if that starts at zero.
        """
        return {}

    def compute_inner_loss(self, prediction: Prediction, batch: Evidence, weights: Weights) -> Tensor:
        """Return the loss of one inner step, which the inner loop then divides by the number of items per class.

        Args:
            prediction: The network's prediction for `batch.x`, with leading axis `item`.
            batch: The support or the rollouts. `batch.reward` is each item's weight: 1, or an action's advantage.
            weights: The weights that this step updates, for a regulariser.

        Returns:
            A scalar: the sum over the items within `batch.mask`.
        """
        if self.critic is not None:
            return torch.where(batch.mask, self.critic(prediction, batch.y), 0).sum()
        item_weights = batch.reward if self.offset is None else batch.reward + self.offset
        return compute_weighted_nll(prediction, batch.y, item_weights, batch.mask)

    def get_learning_rate(self, name: str, step: int) -> Tensor | float:
        """Return the inner learning rate of one parameter at one step.

        Args:
            name: The name of the parameter.
            step: The index of the step on this batch, from 0. `test_steps` may take it past `inner_steps`.

        Returns:
            A number, or a tensor that broadcasts to the parameter and may be meta-learned.
        """
        if not name.startswith("head."):
            return self.options.inner_lr
        multiplier = self.network.head.learning_rate_multipliers.get(name.removeprefix("head."), 1.0)
        return multiplier * (self.options.head_lr or self.options.inner_lr)

    def update_weights(
        self, weights: Weights, gradients: Weights, loss: Tensor, step: int, optimizer_state: Weights
    ) -> tuple[Weights, Weights]:
        """Apply the update rule once, without modifying its arguments. The default is gradient descent.

        Args:
            weights: The weights to update. At the first step from a zero head, they are only that head's.
            gradients: The gradient of the inner loss for each of `weights`.
            loss: The inner loss, a scalar.
            step: The index of the step on this batch, from 0.
            optimizer_state: The tensors that the previous step returned, such as momentum. It is empty at step 0.

        Returns:
            The new weights and the new optimizer state.
        """
        updated_weights = {}
        for name, weight in weights.items():
            learning_rate = self.get_learning_rate(name, step)
            if isinstance(learning_rate, Tensor):
                updated_weights[name] = weight - learning_rate * gradients[name]
            else:
                updated_weights[name] = weight.sub(gradients[name], alpha=learning_rate)
        return updated_weights, optimizer_state

    def get_step_parameters(self, step: int) -> Weights:
        """Return the values at one inner step of parameters that the inner loop does not adapt. The default is none.

        They replace the network's own parameters in that step, and in a prediction that follows it. `should_adapt`
        must be false for each.

        Args:
            step: As for `get_learning_rate`. A prediction uses the last step, or 0 if the learner takes no steps.
        """
        return {}

    # Further methods for variants.

    def select_inner_encoder(self, encoder: nn.Module) -> nn.Module:
        """Return the part of `encoder` that runs at every inner step. A variant runs the rest once, in `embed`."""
        return encoder

    def get_initial_weights(self) -> Weights:
        """Return the meta-learned parameters that the inner loop adapts. A zero head is not among them."""
        parameters = self.network.named_parameters()
        return {name: value for name, value in parameters if value.requires_grad and self.should_adapt(name)}

    def get_norm_parameters(self) -> Weights:
        """Return the trainable scales and shifts of the network's batch, group, layer and RMS norms."""
        parameters = {name: attrgetter(name)(self.network) for name in self.network.norm_parameter_names}
        return {name: value for name, value in parameters.items() if value.requires_grad}

    def get_adapted_shapes(self) -> dict[str, torch.Size]:
        """Return the shape of every weight that the inner loop updates.

        An output layer that starts each task at zero is listed with one row, which stands for every way.
        """
        weights = self.get_initial_weights() | self._create_zero_head(1)
        return {name: weight.shape for name, weight in weights.items()}

    def unroll_each_step(self, seeds: Tensor, rounds: PackedRounds) -> list[Prediction]:
        """Return one prediction for each inner step: that of all the queries of `rounds` with the weights after it.

        It is for an outer loss that sums over the inner steps, on a family with labels. The arguments are those of
        `unroll`, whose result equals the last prediction.
        """
        state = self.init(seeds)._replace(step_weights=({},) * self._get_step_count())
        predictions_by_round = []
        for evidence, query in rounds.unpack_rounds():
            state = self.observe(state, evidence)
            step_weights = state.step_weights or ()
            step_states = [
                state._replace(weights=weights, step_weights=step_weights[: step + 1])
                for step, weights in enumerate(step_weights)
            ]
            predictions_by_round.append([self.predict(step_state, query) for step_state in step_states])
        return [concatenate_predictions(predictions) for predictions in zip(*predictions_by_round, strict=True)]

    # The `Learner` interface, for a batch of tasks.

    @property
    def usual_steps(self) -> int:
        """The number of inner steps at evaluation."""
        return self.options.inner_steps if self.options.test_steps is None else self.options.test_steps

    def init(self, seeds: Tensor) -> MAMLState:
        return MAMLState({})

    def observe(self, state: MAMLState, evidence: Evidence) -> MAMLState:
        buffer, batch = self._batch_collector.collect_batch(state.buffer, evidence, is_first_batch=not state.weights)
        if batch is None:
            return state._replace(buffer=buffer)
        needs_context = self.network.has_task_norms and not self.transductive
        context = (*state.context, batch) if needs_context else ()
        steps = range(self._get_step_count())
        if state.step_weights is None:
            return MAMLState(self._adapt_tasks(steps, state.weights, {}, batch)[0], context, buffer)
        weights = state.weights
        optimizer_state: Weights = {}
        step_weights = []
        for step in steps:
            weights, optimizer_state = self._adapt_tasks(range(step, step + 1), weights, optimizer_state, batch)
            step_weights.append(weights)
        return MAMLState(weights, context, buffer, tuple(step_weights))

    def predict(self, state: MAMLState, query: Query) -> Prediction:
        # In `unroll_each_step`, the state has recorded the steps up to the one whose prediction is requested.
        step_count = self._get_step_count() if state.step_weights is None else len(state.step_weights)
        predict_task = partial(self._predict_task, max(step_count - 1, 0))
        return self._map_tasks(predict_task, query.x, state.weights, state.context, query)

    def unroll(self, seeds: Tensor, rounds: PackedRounds) -> Prediction:
        if self.spec.feedback != "rewards":
            return super().unroll(seeds, rounds)
        # The weights change only between batches of rollouts, so all the queries of a batch take one forward pass.
        state = self.init(seeds)
        queries: list[Query] = []
        predictions = []
        for evidence, query in rounds.unpack_rounds():
            next_state = self.observe(state, evidence)
            if queries and next_state.weights is not state.weights:
                predictions.append(self.predict(state, concatenate_items(queries)))
                queries = []
            state = next_state
            queries.append(query)
        predictions.append(self.predict(state, concatenate_items(queries)))
        return concatenate_predictions(predictions)

    def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
        yield self.network.head.find_unused_shape_options("max_ways", "mixture", "filters", "depth")
        yield from find_unused_maml_options(self.options, self.spec, usage.is_training and self.traits.is_episodic)
        if self.options.head_lr and all(name.startswith("head.") for name in self.get_initial_weights()):
            yield Unused("inner_lr", reason=f"only the head adapts, at learner.head_lr={self.options.head_lr}")

    def validate_training(self) -> None:
        """Check that the learner can learn. The trainer calls this after it has loaded or frozen the backbone.

        `inner_steps=0` is accepted: it is the baseline without adaptation.

        Raises:
            UsageError: If no trainable parameter is adapted, a zero head stays zero because its learning rate is 0 at
                every step, or a learned inner loss gets no meta-gradient.
        """
        self._validate_adapted_weights()
        if not self.options.inner_steps:
            return
        if self._has_zero_head and self._has_constant_head():
            raise UsageError(
                f"{type(self).__name__}.get_learning_rate is 0 for head.out.weight at every inner step, and that "
                "weight starts each task at zero, so no gradient would reach the backbone. Return a non-zero rate, or "
                "set learner.head=learned."
            )
        if self.critic is not None and self.options.first_order:
            raise UsageError(
                "learner.inner_loss=learned is trained through the inner gradient, which learner.first_order=true "
                "treats as a constant. Set learner.first_order=false or learner.inner_loss=likelihood."
            )

    def _has_constant_head(self) -> bool:
        """Return whether the inner loop is known to leave the output layer's weight at its initial value."""
        methods = ("initialize_task_weights", "update_weights")
        if any(getattr(type(self), name) is not getattr(MAML, name) for name in methods):
            return False
        with torch.enable_grad():  # A meta-learned rate may start at 0.
            rates = [self.get_learning_rate("head.out.weight", step) for step in range(self.options.inner_steps)]
        return not any(rate.requires_grad or rate.any() for rate in map(torch.as_tensor, rates))

    def _can_be_transductive(self) -> bool:
        return self.network.has_task_norms or super()._can_be_transductive()

    def _configure_head(self) -> None:
        """Decide whether the head's output layer starts each task at zero, and if so exclude it from meta-learning."""
        head = self.network.head
        is_classifier = head.max_ways is not None
        self._has_zero_head = self.options.head == "zero" or (self.options.head == "auto" and is_classifier)
        if self._has_zero_head and not is_classifier:
            head.load_state_dict(head.create_zero_parameters(0), strict=False)
            self._has_zero_head = self.options.inner_steps > 0  # Without inner steps, it is meta-learned from zero.
        self.max_ways = None if self._has_zero_head else head.max_ways
        head.out.requires_grad_(not self._has_zero_head)

    def _validate_adapted_weights(self) -> None:
        class_name = type(self).__name__
        if not any(map(self.should_adapt, self.get_adapted_shapes())):
            if has_trainable_parameters(self.network.encoder):
                raise UsageError(f"{class_name}.should_adapt is false for every parameter. Adapt at least one.")
            raise UsageError(
                f"{class_name}.should_adapt is false for every parameter of the head, and its backbone has no "
                "trainable parameter, so it would adapt nothing. Set learner.backbone to a trainable network, and do "
                "not set train.frozen."
            )
        for name in self._create_zero_head(1):
            if not self.should_adapt(name):
                raise UsageError(
                    f"{class_name} does not adapt {name}, which starts each task at zero, so no gradient would reach "
                    "the backbone. Adapt it, or set learner.head=learned."
                )

    def _update_backbone_profiles(self) -> None:
        """Record in the profile of a user's backbone how the inner loop uses it, so that the probe tests that use."""
        adapts_encoder = any(name.startswith("encoder.") for name in self.get_initial_weights())
        is_second_order = self.options.inner_steps > 0 and not self.options.first_order
        for profile in get_profiles(self.network).values():
            profile.is_adapted = True
            profile.needs_second_derivative = adapts_encoder and is_second_order
            profile.kernels = UnfusedKernelMode

    def _create_zero_head(self, way_count: int) -> Weights:
        """Return zeros for the weights of the output layer, or an empty dict if that layer is meta-learned."""
        parameters = self.network.head.create_zero_parameters(way_count) if self._has_zero_head else {}
        return {f"head.{name}": value for name, value in parameters.items()}

    def _get_valid_step_parameters(self, step: int) -> Weights:
        """Return `get_step_parameters(step)`, or raise a UsageError if one of them would be ignored."""
        step_parameters = self.get_step_parameters(step)
        if not step_parameters:
            return step_parameters
        fixed_names = dict(self.network.named_parameters()).keys() - self.get_adapted_shapes().keys()
        invalid_names = sorted(step_parameters.keys() - fixed_names)
        if invalid_names:
            raise UsageError(
                f"{type(self).__name__}.get_step_parameters must return parameters of self.network for which "
                f"should_adapt is false; got {', '.join(invalid_names)}."
            )
        return step_parameters

    def _get_step_count(self) -> int:
        return self.options.inner_steps if self.training else self.usual_steps

    def _map_tasks[Result](self, function: Callable[..., Result], x: Tensor, *arguments: Any) -> Result:
        """Map `function` over the tasks of `arguments`, in the fastest way for the device of the inputs `x`."""
        is_supervised_evaluation = not (self.training or torch.is_grad_enabled() or self.spec.feedback == "rewards")
        # The loop takes its gradients with autograd, which inference mode disables.
        if self.network.is_large and x.is_cpu and is_supervised_evaluation and not torch.is_inference_mode_enabled():
            return self.network.mapper.map_with_fused_kernels(function, *arguments)
        return self.network.mapper.map_tasks(function, *arguments)

    def _adapt_tasks(
        self, steps: range, weights: Weights, optimizer_state: Weights, batch: Evidence
    ) -> tuple[Weights, Weights]:
        """Run the inner loop on every task.

        With checkpointing, it stores the activations of one step, and the weights of about `2 * sqrt(len(steps))`.
        """
        if not self.traits.uses_checkpointing or len(steps) < 2:
            return self._map_tasks(partial(self._run_inner_loop, steps), batch.x, weights, optimizer_state, batch)
        segment_length = 1 if len(steps) <= 8 else isqrt(len(steps))
        for start in range(0, len(steps), segment_length):
            adapt_segment = partial(self._adapt_tasks, steps[start : start + segment_length])
            weights, optimizer_state = run_checkpointed(self, adapt_segment, weights, optimizer_state, batch)
        return weights, optimizer_state

    def _predict_task(
        self, step: int, adapted_weights: Weights, context: tuple[Evidence, ...], query: Query
    ) -> Prediction:
        """Predict one task's queries. The items of `context` are prepended only to supply batch norm's statistics."""
        x = torch.cat([*(batch.x for batch in context), query.x]) if context else query.x
        statistics_mask = torch.cat([*(batch.mask for batch in context), query.mask & self.transductive])
        weights = self.get_step_parameters(step) | self._create_zero_head(len(query.ways)) | adapted_weights
        context_count = sum(len(batch.x) for batch in context)  # `len(query.x)` would fix an export's batch size.
        return self.network.call_with_weights(weights, x, statistics_mask, query.ways, context_count)
