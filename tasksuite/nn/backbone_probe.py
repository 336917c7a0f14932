"""Probes a copy of a user's backbone, installs the repairs that it needs, and records the errors that remain.

A recorded error is raised only before training, evaluation or prediction, so a stored run always opens.
"""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from gymnasium.spaces import Space
from torch import Tensor, nn

from tasksuite.core.errors import UsageError
from tasksuite.core.torch_compat import BatchNormBase
from tasksuite.nn.backbone_guard import EvaluationDropout, Repairs, install_repairs
from tasksuite.nn.backbone_outputs import select_features
from tasksuite.nn.backbone_profile import BackboneProfile, attach_profile
from tasksuite.nn.global_generators import fork_generators, monitor_generators
from tasksuite.nn.layer_trace import BatchItem, describe_failure, describe_layer, find_first_divergence, trace_layers
from tasksuite.nn.module_state import (
    StateEntry,
    WriteRecorder,
    describe_unsaved_state,
    get_tensors,
    is_saved,
    isolate_state,
    read_state,
    record_changes,
)
from tasksuite.nn.probe_budget import WorkBudget
from tasksuite.nn.probe_inputs import (
    OTHER_SHAPE_TOLERANCE,
    SAME_SHAPE_TOLERANCE,
    are_close,
    create_items,
    create_outliers,
    create_sentinel_items,
)
from tasksuite.nn.probe_setup import create_probe_copy, materialize_weights
from tasksuite.spaces import create_dummy_batch, describe_space, to_channels_last


class _Evaluation(NamedTuple):
    triple_features: Tensor
    pair_features: Tensor
    per_item_state: set[StateEntry]  # entries whose shapes follow the batch size


class _Probe:
    """Calls a copy of a backbone on synthetic batches, to fill in its `profile` and the `repairs` that it needs.

    `triple`, `pair` and `single` are batches of 3, 2 and 1 items that all contain the same item under test, and
    `other_triple` surrounds that item with extreme ones. If its output differs between them, the backbone mixes items.
    """

    def __init__(self, network: nn.Module, space: Space[Any], prepare: Callable[[Tensor], Tensor]) -> None:
        self.network = create_probe_copy(network)
        self.space = space
        self.prepare = prepare
        self.is_training = False
        self.repairs = Repairs()
        install_repairs(self.network, self.repairs)
        items = create_items(space, 3, seed=0)
        extreme_items = create_items(space, 2, seed=1, extreme=True)
        # The item under test is at index 1 of a triple, so that dependence in either direction shows.
        self.triple = prepare(items)
        self.other_triple = prepare(torch.stack([extreme_items[0], items[1], extreme_items[1]]))
        self.pair = prepare(items[1:])
        self.single = prepare(items[1:2])
        self.outliers = prepare(create_outliers(space, 2, seed=2))
        self.raw_neighbours = (items[::2], extreme_items)
        self.budget = WorkBudget()  # in calls on 3 items
        self.profile = BackboneProfile(self.pair)
        self.isolated_state: list[StateEntry] = []

    def set_mode(self, training: bool) -> nn.Module:
        """Put the network in training or evaluation mode, and return it.

        Standard batch norm layers stay in evaluation mode, because they are allowed to mix items in training.
        """
        self.is_training = training
        self.network.train(training)
        for layer in self.network.modules():
            if training and isinstance(layer, BatchNormBase):
                layer.training = False
        return self.network

    def call_network(self, x: Tensor, seed: int = 0) -> Any:
        """Return the network's output for `x`, with the global generators seeded by `seed`, and restore its state."""
        with fork_generators(seed), isolate_state(self.network, self.isolated_state):
            return self.network(x.clone())

    def observe_call(self, x: Tensor) -> tuple[Any, dict[StateEntry, Any]]:
        """Call the network on `x`, record the repairs that the call needs, and return its output and changed state.

        All state except the parameters' values is restored afterwards.
        """
        initial_state = read_state(self.network)
        parameters = {entry: value for entry, value in initial_state.items() if entry.kind == "parameter"}
        inputs = x.clone()
        with (
            fork_generators(0),
            isolate_state(self.network, [entry for entry in initial_state if entry.kind != "parameter"]),
            record_changes(self.network) as changes,
            WriteRecorder() as recorder,
            EvaluationDropout(self.network) as dropout,
        ):
            output = self.network(inputs)
        self.repairs.disables_dropout |= dropout.intervened
        self.repairs.copies_inputs |= recorder.has_written(inputs) or not are_close(inputs, x, 0)
        for entry, value in changes.items():
            layer = self.network.get_submodule(entry.layer_name)
            if entry not in initial_state:
                delattr(layer, entry.name)
            elif entry in parameters and value is not parameters[entry]:
                self.profile.training_error = (
                    f"{describe_layer(self.network, entry.layer_name)} replaces its parameter {entry.name!r} in each "
                    f"call, so the optimizer could not update it. Assign to {entry.name}.data instead"
                )
        return output, changes

    def observe_mode(self, training: bool) -> tuple[dict[int, Any], set[StateEntry], dict[StateEntry, Any]]:
        """Call the network on 3 and on 2 items, in training or evaluation mode.

        It returns the outputs by batch size, the state entries whose shapes depend on the batch size, and the new value
        of every entry that the calls changed.
        """
        self.set_mode(training)
        triple_output, changes = self.observe_call(self.other_triple)
        pair_output, pair_changes = self.observe_call(self.pair)
        per_item_state = {entry for entry in changes if _has_different_shapes(changes[entry], pair_changes.get(entry))}
        self.isolated_state += [entry for entry in changes | pair_changes if entry not in self.isolated_state]
        return {3: triple_output, 2: pair_output}, per_item_state, changes | pair_changes

    def has_carried_state(self, expected: Tensor, training: bool, ignored: Iterable[StateEntry] = ()) -> bool:
        """Return whether earlier calls in the current mode change the network's output for a fixed batch of 3 items.

        That output is computed in the mode `training`, and compared with `expected`. Changes to the `ignored` entries
        are undone first. A cheap network gets more calls, to outlast a warm-up.
        """
        history_mode = self.is_training
        try:
            with isolate_state(self.network, self.isolated_state):
                with isolate_state(self.network, ignored):
                    for x in (self.pair, self.other_triple) * self.budget.get_repeat_count(1, 16):
                        self.network(x.clone())
                with fork_generators(0):
                    return not are_close(expected, self.set_mode(training)(self.triple.clone()), 0)
        except Exception:  # User code may raise any type on a stored tensor of another batch size.
            return True
        finally:
            self.set_mode(history_mode)

    def describe_divergence(
        self, x: Tensor, item_index: int, tolerance: float, seed: int = 0, reference: Tensor | None = None
    ) -> str:
        """Describe the first layer whose output for `x[item_index]` differs from that for the same item elsewhere.

        That item is at the same index of the batch `reference`, or by default at index 1 of the triple.
        """
        reference_index = item_index
        if reference is None:
            reference = self.triple
            reference_index = 1
        with trace_layers(self.network) as first_trace:
            self.call_network(reference)
        with trace_layers(self.network) as second_trace:
            self.call_network(x, seed)
        first = BatchItem(first_trace, len(reference), reference_index)
        second = BatchItem(second_trace, len(x), item_index)
        return describe_layer(self.network, find_first_divergence(first, second, tolerance))

    def find_randomness(self, expected: Tensor, seeds: Iterable[int]) -> str | None:
        """Return an error message that names a layer whose output varies between calls, or None if none does.

        It calls the network on the same 3 items once for each of `seeds`, and compares the output with `expected`.
        """
        for seed in seeds:
            if are_close(expected, self.call_network(self.triple, seed), SAME_SHAPE_TOLERANCE):
                continue
            layer = self.describe_divergence(self.triple, 1, SAME_SHAPE_TOLERANCE, seed)
            if seed == 0:  # `expected` had this seed too.
                return (
                    f"{layer} gives another output in each call in evaluation mode. Draw random numbers and update "
                    "statistics only if self.training is true"
                )
            return (
                f"{layer} is random in evaluation mode, so results would not be reproducible. Sample only if "
                "self.training is true"
            )
        return None

    def find_mixing(self, expected: Tensor, outputs: list[Tensor]) -> str | None:
        """Describe the layer that makes one item's output depend on the rest of its batch, or return None.

        `expected` is the output for a batch of 3 with that item at index 1. `outputs` are those for a batch of 3 with
        other neighbours, and for a batch of 2 that starts with the item. A large batch with outliers is tested too,
        because some layers mix items only there.
        """
        if not are_close(expected[1], outputs[0][1], SAME_SHAPE_TOLERANCE):
            return self.describe_divergence(self.other_triple, 1, SAME_SHAPE_TOLERANCE)
        if not are_close(expected[1], outputs[1][0], OTHER_SHAPE_TOLERANCE):
            return self.describe_divergence(self.pair, 0, OTHER_SHAPE_TOLERANCE)
        batch = torch.cat([self.outliers, *[self.single] * (3 * self.budget.get_repeat_count(1, 42))])
        try:
            features = self.observe_call(batch)[0]
        except Exception:  # User code may reject outliers with any type of error.
            return None
        for index in range(len(self.outliers), len(batch)):
            if not are_close(expected[1], features[index], OTHER_SHAPE_TOLERANCE):
                return self.describe_divergence(batch, index, OTHER_SHAPE_TOLERANCE)
        return None

    def find_sentinel_mixing(self) -> str | None:
        """Describe a layer that mixes items only where a value marks missing data, as in batch-mean imputation."""
        for sentinel_items in create_sentinel_items(self.space, seed=3)[: self.budget.get_repeat_count(2, 4)]:
            try:
                first_batch, second_batch = (
                    self.prepare(torch.cat([neighbours[:1], sentinel_items, neighbours[1:]]))
                    for neighbours in self.raw_neighbours
                )
                first_features = self.call_network(first_batch)
                second_features = self.call_network(second_batch)
            except Exception:  # User code may reject these values with any type of error.
                continue
            for index in (1, 2):
                if not are_close(first_features[index], second_features[index], SAME_SHAPE_TOLERANCE):
                    return self.describe_divergence(second_batch, index, SAME_SHAPE_TOLERANCE, reference=first_batch)
        return None

    def check_independence(self, expected: Tensor, outputs: list[Tensor], draws_numbers: bool) -> None:
        """Record in the profile whether the network is random in evaluation mode or, if not, whether it mixes items."""
        mixing_layer = self.find_mixing(expected, outputs) or self.find_sentinel_mixing()
        call_count = self.budget.get_repeat_count(3, 256)
        if draws_numbers:  # A draw may rarely change the output, as in stochastic depth, or never, as in LayerDrop.
            self.profile.evaluation_error = self.find_randomness(expected, range(call_count))
        elif mixing_layer:  # The cause may be a generator of its own.
            self.profile.evaluation_error = self.find_randomness(expected, [0] * call_count)
        if not self.profile.evaluation_error:
            self.profile.mixing_layer = mixing_layer

    def supports_small_batches(self, expected: Tensor, compares_values: bool) -> bool:
        """Return whether batches of 1 and 0 items give outputs of the right shapes and, if requested, values."""
        try:
            output = self.call_network(self.single)
            shapes = output.shape, self.call_network(self.single[:0]).shape
        except Exception:  # User code may raise any type after squeeze() or view(0, -1).
            return False
        if shapes != (expected[:1].shape, expected[:0].shape):
            return False
        return not compares_values or are_close(expected[1:2], output, OTHER_SHAPE_TOLERANCE)

    def probe_evaluation(self) -> _Evaluation:
        """Test the network in evaluation mode, and record its errors and repairs. Raise a UsageError if it fails."""
        try:
            outputs, per_item_state, changes = self.observe_mode(training=False)
        except UsageError:
            raise
        except Exception as error:  # User code may raise any type.
            failure = describe_failure(self.network, lambda: self.call_network(self.other_triple), error)
            raise UsageError(f"The backbone cannot take {describe_space(self.space)}: {failure}.") from None
        self.repairs.evaluation_key, features = select_features(self.network, self.space, outputs)
        with monitor_generators() as monitor, isolate_state(self.network, self.isolated_state), self.budget:
            expected = self.network(self.triple.clone())
        self.check_independence(expected, features, monitor.has_drawn)
        changes_attributes = any(entry.kind == "attribute" for entry in changes)
        is_carried = changes_attributes and self.has_carried_state(expected, training=False)
        # Other attributes stay visible after a call, since a learner may read them. A number may count the calls.
        self.repairs.evaluation_state = tuple(
            entry
            for entry, value in changes.items()
            if is_carried or entry.kind != "attribute" or isinstance(value, int | float)
        )
        is_independent = not (self.profile.mixing_layer or self.profile.evaluation_error)
        self.repairs.pads_small_batches = not self.supports_small_batches(expected, is_independent)
        return _Evaluation(expected, features[1], per_item_state)

    def probe_training(self, evaluation: _Evaluation) -> None:
        """Test the network in training mode, and record its errors, its repairs and the state that it changes."""
        outputs, per_item_state, changes = self.observe_mode(training=True)
        per_item_state |= evaluation.per_item_state
        self.repairs.training_key, features = select_features(
            self.network, self.space, outputs, evaluation.pair_features
        )
        is_reset = {
            entry: entry in per_item_state and (entry.kind == "buffer" or entry in self.repairs.evaluation_state)
            for entry in changes
        }
        self.repairs.training_state = tuple(entry for entry in changes if is_reset[entry])
        retained = [entry for entry in changes if not is_reset[entry]]
        self.profile.is_traceable = all(
            entry.kind == "attribute" and get_tensors(changes[entry]) and entry not in self.repairs.evaluation_state
            for entry in retained
        )
        expected = self.call_network(self.triple)
        buffers = tuple(entry for entry in retained if entry.kind == "buffer")
        if buffers and (
            self.has_carried_state(expected, training=True)
            or self.has_carried_state(evaluation.triple_features, training=False)
        ):
            self.profile.accumulated_state = buffers
        self.check_unsaved_state(retained, evaluation.triple_features)
        if are_close(expected[1], features[0][1], SAME_SHAPE_TOLERANCE):
            mixing_layer = self.find_sentinel_mixing()
        else:
            mixing_layer = self.describe_divergence(self.other_triple, 1, SAME_SHAPE_TOLERANCE)
        # A layer with its own generator differs between any two calls, which is no evidence of mixing.
        if mixing_layer and are_close(expected, self.call_network(self.triple), SAME_SHAPE_TOLERANCE):
            self.profile.training_mixing_layer = mixing_layer
        self.repairs.pads_small_batches |= not self.supports_small_batches(expected, compares_values=False)

    def check_unsaved_state(self, entries: list[StateEntry], evaluation_features: Tensor) -> None:
        """Record an error if evaluation reads a value that training accumulates, and that a run would not store."""
        saved = [entry for entry in entries if is_saved(self.network, entry)]
        unsaved = [entry for entry in entries if entry not in saved]
        if unsaved and self.has_carried_state(evaluation_features, training=False, ignored=saved):
            self.profile.training_error = describe_unsaved_state(self.network, unsaved)

    def supports_channels_last(self, pair_features: Tensor) -> bool:
        """Return whether the network has trainable convolutions, and gives `pair_features` on channels-last images.

        Convolutions are much faster in that memory format, but a network that relies on the strides fails.
        """
        convolutions = [layer for layer in self.network.modules() if isinstance(layer, nn.Conv2d)]
        if self.pair.ndim != 4 or not any(layer.weight.requires_grad for layer in convolutions):
            return False
        try:
            with isolate_state(self.network, self.isolated_state):
                actual = self.set_mode(training=False)(to_channels_last(self.pair.clone()))
                self.set_mode(training=True)(to_channels_last(self.pair.clone()))
        except Exception:  # User code may raise any type.
            return False
        return are_close(pair_features, actual, 1e-3)

    def run_checks(self) -> Tensor:
        """Test the backbone in both modes, record its defects and their workarounds, and return 2 items' features."""
        evaluation = self.probe_evaluation()
        try:
            self.probe_training(evaluation)
        except Exception as error:  # User code may raise any type.
            failure = describe_failure(self.network, lambda: self.call_network(self.other_triple), error)
            self.profile.training_error = f"in training mode, {failure}"
        self.profile.state = tuple(self.isolated_state)
        return evaluation.pair_features


def _has_different_shapes(first: Any, second: Any) -> bool:
    return [tensor.shape for tensor in get_tensors(first)] != [tensor.shape for tensor in get_tensors(second)]


def probe_backbone(network: nn.Module, space: Space[Any], prepare: Callable[[Tensor], Tensor]) -> Tensor:
    """Probe `network` in both modes and at several batch sizes, repair it in place, and attach its profile.

    Its weights, its buffers and the global generators stay unchanged, except that lazy modules are initialised.

    Args:
        network: A backbone from inputs of shape `item ...` to features of shape `item feature ...`.
        space: The space of its raw inputs.
        prepare: Converts raw inputs to the inputs of `network`.

    Returns:
        The features of 2 items, for their shape.

    Raises:
        UsageError: If it fails on `space` in evaluation mode, or its output has no unambiguous features.
    """
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        materialize_weights(network, prepare(create_dummy_batch(space, 2)))
        with fork_generators(2):
            probe = _Probe(network, space, prepare)
            features = probe.run_checks()
            profile = probe.profile
            profile.suits_channels_last = probe.supports_channels_last(features)
    profile.uses_batch_statistics = any(
        isinstance(layer, BatchNormBase) and layer.running_mean is None for layer in network.modules()
    )
    if probe.repairs != Repairs():
        install_repairs(network, probe.repairs)
    attach_profile(network, profile)
    return features
