"""Detection of defects in the methods of a user's learner, and repair of those whose intent is unambiguous."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.core.user_methods import list_user_methods
from tasksuite.nn.backbone_guard import EvaluationDropout
from tasksuite.nn.backbone_profile import get_profiles
from tasksuite.nn.global_generators import fork_generators, monitor_generators
from tasksuite.nn.layer_trace import describe_error, describe_layer, trace_layers
from tasksuite.nn.module_state import (
    StateEntry,
    WriteRecorder,
    describe_unsaved_state,
    get_tensors,
    is_saved,
    read_state,
    record_changes,
)
from tasksuite.nn.probe_budget import WorkBudget
from tasksuite.nn.probe_inputs import SAME_SHAPE_TOLERANCE, are_close
from tasksuite.nn.probe_setup import create_probe_copy
from tasksuite.nn.second_derivatives import find_inexact_function
from tasksuite.protocol import Family, Learner, Query, Round
from tasksuite.protocol.learner_capabilities import describe_transductive_setting
from tasksuite.protocol.runner import compute_training_loss, create_embed_function, map_tensors
from tasksuite.runs.probe_episodes import (
    TASK_COUNT,
    generate_probe_rounds,
    has_synthetic_rounds,
    resize_round,
    select_queries,
)
from tasksuite.runs.probe_repairs import MethodRepairs, install_method_repairs
from tasksuite.runs.probe_runner import (
    DEFAULT_TASK_INDICES,
    TESTED_TASK_INDEX,
    compute_continuous_outputs,
    compute_outputs,
    embed_rounds,
    play_rounds,
    select_tasks,
)

_OTHER_SHAPE_TOLERANCE = 0.02  # An iterative learner amplifies the rounding differences between batch shapes.
_LARGE_BATCH_SIZE = 16
_EXTREME_TASK_INDEX = TASK_COUNT - 1
_QUERY_MIXING = "its prediction for one query depends on the other queries"


def _replace_other_queries(round_: Round) -> Round:
    """Replace all but the last query of the tested task by those of the task with extreme input values."""
    x = round_.query.x.clone()
    x[TESTED_TASK_INDEX, :-1] = x[_EXTREME_TASK_INDEX, :-1]
    return round_._replace(query=round_.query._replace(x=x))


class _MethodProbe:
    """Tests a CPU copy of a learner on `raw_rounds`, and applies the resulting repairs and traits to the original."""

    def __init__(self, learner: Learner[Any], raw_rounds: list[Round]) -> None:
        self.original = learner
        self.learner = create_probe_copy(learner).eval()
        self.class_name = type(learner).__name__
        self.raw_rounds = raw_rounds
        self.rounds = raw_rounds  # `run_first_episode` replaces them by their embedded form.
        self.repairs = MethodRepairs()
        self.budget = WorkBudget()  # Its unit is one episode.

    def compute_outputs(self, rounds: list[Round], task_indices: Sequence[int] = DEFAULT_TASK_INDICES) -> Tensor:
        """Play the tasks of `rounds` at `task_indices` with the probe's copy of the learner, and return its outputs."""
        return compute_outputs(self.learner, rounds, task_indices)

    def play_default_tasks(self, before_predict: Callable[[Any, Query], Any] | None = None) -> Tensor:
        """Play the probe's default tasks, and return the outputs. `before_predict` gets each state and query."""
        rounds = select_tasks(self.rounds, DEFAULT_TASK_INDICES)
        return play_rounds(self.learner, rounds, DEFAULT_TASK_INDICES, before_predict)

    def run_first_episode(self) -> list[StateEntry]:
        """Play one episode, install the repairs that it shows to be needed, and return the state that it changed.

        The result lists parameters, buffers and attributes.
        """
        raw_rounds = map_tensors(Tensor.clone, self.raw_rounds)

        def detect_state_mutation(state: Any, query: Query) -> None:
            with WriteRecorder() as state_recorder:
                self.learner.predict(state, query)
            self.repairs.copies_inputs |= any(map(state_recorder.has_written, get_tensors(state)))

        with record_changes(self.learner) as changes, EvaluationDropout(self.learner) as dropout:
            with WriteRecorder() as embed_recorder:
                self.rounds = embed_rounds(self.learner, raw_rounds)
            rounds = select_tasks(self.rounds, DEFAULT_TASK_INDICES)
            with WriteRecorder() as play_recorder, self.budget:
                play_rounds(self.learner, rounds, DEFAULT_TASK_INDICES, detect_state_mutation)
        self.repairs.disables_dropout = dropout.intervened
        self.repairs.copies_inputs |= any(map(embed_recorder.has_written, get_tensors(raw_rounds)))
        self.repairs.copies_inputs |= any(map(play_recorder.has_written, get_tensors(rounds)))
        install_method_repairs(self.learner, self.repairs)
        return list(changes)

    def check_constant_weights(self, initial_weights: dict[str, Tensor]) -> None:
        for name, tensor in self.learner.state_dict().items():
            if name not in initial_weights or not are_close(initial_weights[name], tensor, SAME_SHAPE_TOLERANCE):
                raise UsageError(
                    f"{self.class_name} changes its parameter or buffer {name!r} in evaluation, so each task would "
                    "affect the next. Adapt a copy, and return it in the state."
                )

    def check_task_storage(self, expected: Tensor, changed_entries: list[StateEntry]) -> None:
        """Check that observing other tasks between `observe` and `predict` changes no output."""
        other_task_indices = [0, _EXTREME_TASK_INDEX]

        def observe_other_tasks(*_: Any) -> None:
            with fork_generators(1):
                other_state = self.learner.init(torch.tensor(other_task_indices))
                self.learner.observe(other_state, select_tasks(self.rounds, other_task_indices)[0].support)

        with fork_generators(0):
            actual = self.play_default_tasks(observe_other_tasks)
        if not are_close(expected, actual, SAME_SHAPE_TOLERANCE):
            raise create_task_storage_error(self.learner, changed_entries)

    def is_deterministic(self, expected: Tensor) -> bool:
        """Return whether the outputs equal `expected` under other global seeds.

        A random draw may change an output only rarely, so a learner that draws at all is tried with many seeds.
        """
        with monitor_generators() as monitor:
            first_outputs = self.play_default_tasks()
        seeds = range(1, self.budget.get_repeat_count(2, 128)) if monitor.has_drawn else ()
        seeded_outputs = (compute_outputs(self.learner, self.rounds, global_seed=seed) for seed in seeds)
        return all(
            are_close(expected, actual, SAME_SHAPE_TOLERANCE) for actual in chain([first_outputs], seeded_outputs)
        )

    def ensure_determinism(self, expected: Tensor) -> Tensor:
        """Seed the learner's adaptation if it is random, and return the expected outputs after that repair."""
        if self.is_deterministic(expected):
            return expected
        if self.learner.spec.feedback == "labels":  # With rewards, equal draws in each round would stop exploration.
            self.repairs.seeds_adaptation = True
            expected = self.compute_outputs(self.rounds)
            if self.is_deterministic(expected):
                return expected
        raise self.create_randomness_error()

    def create_randomness_error(self) -> UsageError:
        return UsageError(
            f"{self.class_name} draws from a global random generator in evaluation mode, so results would not be "
            "reproducible. Sample only if self.training is true, or draw from Stream.of(NAME, seeds) with the seeds "
            "that init receives."
        )

    def refuse_unless_transductive(self, defect: str) -> None:
        """Raise a UsageError for `defect`, a dependence between batch items, unless the learner is transductive."""
        if not self.original.transductive:
            raise UsageError(
                f"{self.class_name} is not declared transductive, but {defect}. Take no statistics over that axis "
                "(as batch norm, or attention with batch_first=False, does), or "
                f"{describe_transductive_setting(self.original)}, which marks the results as transductive."
            )

    def handle_batch_mixing(self, defect: str) -> None:
        """Refuse a learner that mixes the entries of a batch, or if it is transductive, run its tasks one by one."""
        self.refuse_unless_transductive(defect)
        self.original.traits = replace(self.original.traits, mixes_batch_items=True)

    def check_embedding(self) -> None:
        """Check that an item's embedding is deterministic, and independent of the other items and of their count."""
        inputs = self.raw_rounds[0].support.x
        if not inputs.shape[1]:
            inputs = self.raw_rounds[-1].query.x
        items = inputs[:, 0]  # one per task
        embed = create_embed_function(self.learner)
        expected = embed(items[[0, 1]])[1]
        if not are_close(expected, embed(items[[0, 1]])[1], SAME_SHAPE_TOLERANCE):
            raise self.create_randomness_error()
        extreme_item_count = _LARGE_BATCH_SIZE if "embed" in list_user_methods(type(self.learner)) else 2
        extreme_batch = items[[1, *[_EXTREME_TASK_INDEX] * extreme_item_count]]
        if not are_close(expected, embed(extreme_batch)[0], _OTHER_SHAPE_TOLERANCE / 10):
            self.handle_batch_mixing("its embed method mixes the items of a batch")
            return
        actual = self.call_at_size_1("item", lambda: embed(items[[1]]))
        if not are_close(expected[None], actual, _OTHER_SHAPE_TOLERANCE):
            raise self.create_size_1_error("item", "its embed method returns another shape or value")

    def create_size_1_error(self, axis: str, cause: str) -> UsageError:
        """Create the error for a learner that fails if its task, item or query `axis` has length 1."""
        return UsageError(
            f"{self.class_name} fails on a batch of 1 {axis}: {cause}. Keep that axis, as squeeze(dim) does and "
            "squeeze() does not."
        )

    def call_at_size_1(self, axis: str, call: Callable[[], Tensor]) -> Tensor:
        """Return `call()`, whose batch has length 1 on `axis`, and convert any exception into a `UsageError`."""
        with trace_layers(self.learner, keep_tensors=False) as trace:
            try:
                return call()
            except Exception as error:  # User code may raise any type.
                layer = describe_layer(self.learner, trace.get_active_name()) if trace.active else "it"
                raise self.create_size_1_error(axis, f"{layer} raised {describe_error(error)}") from None

    def has_equal_outputs_at_size_1(self, axis: str, rounds: list[Round], task_indices: Sequence[int]) -> bool:
        """Return whether a batch that has length 1 on `axis` gives the outputs of the default batch."""
        expected = compute_continuous_outputs(self.learner, self.rounds)
        actual = self.call_at_size_1(axis, lambda: compute_continuous_outputs(self.learner, rounds, task_indices))
        return are_close(expected, actual, _OTHER_SHAPE_TOLERANCE)

    def check_query_independence(self, expected: Tensor) -> None:
        """Check that a query's outputs stay the same if the other queries are replaced or removed."""
        if self.original.transductive or self.rounds[0].query.x.shape[1] < 2:
            return
        actual = self.compute_outputs([_replace_other_queries(round_) for round_ in self.rounds])
        if not are_close(expected, actual, SAME_SHAPE_TOLERANCE):
            self.refuse_unless_transductive(_QUERY_MIXING)
        single_query_rounds = [select_queries(round_, slice(-1, None)) for round_ in self.rounds]
        if not self.has_equal_outputs_at_size_1("query", single_query_rounds, DEFAULT_TASK_INDICES):
            self.refuse_unless_transductive(_QUERY_MIXING)

    def check_resized_queries(self, family: Family) -> None:
        """Check that the queries do not influence each other in an episode of about the family's ways and shots.

        A nearest-neighbour graph, for example, may connect queries only in an episode of that size.
        """
        if self.original.transductive or not has_synthetic_rounds(family.spec):
            return
        try:
            round_ = resize_round(self.rounds[0], family)
            expected = self.compute_outputs([round_], [TESTED_TASK_INDEX])
            actual = self.compute_outputs([_replace_other_queries(round_)], [TESTED_TASK_INDEX])
        except Exception:  # User code may raise any type, as on the singular matrix of repeated items.
            return
        if not are_close(expected, actual, SAME_SHAPE_TOLERANCE):
            self.refuse_unless_transductive(_QUERY_MIXING)

    def check_task_independence(self, expected: Tensor) -> None:
        """Check that a task's outputs stay the same if the other task of the batch is replaced or removed."""
        actual = self.compute_outputs(self.rounds, [_EXTREME_TASK_INDEX, TESTED_TASK_INDEX])
        is_independent = are_close(expected, actual, SAME_SHAPE_TOLERANCE)
        if is_independent:
            is_independent = self.has_equal_outputs_at_size_1("task", self.rounds, [TESTED_TASK_INDEX])
            is_independent |= self.repairs.seeds_adaptation  # Its seeded draws depend on the batch size.
        if not is_independent:
            self.handle_batch_mixing(
                "its predictions for one task depend on the other tasks of the batch, or on their count"
            )

    def check_evaluation(self, changed_entries: list[StateEntry]) -> None:
        """Run the checks of evaluation mode, and install the repairs on the original learner."""
        self.check_embedding()
        expected = self.compute_outputs(self.rounds)
        self.check_task_storage(expected, changed_entries)
        expected = self.ensure_determinism(expected)
        self.check_query_independence(expected)
        self.check_task_independence(expected)
        if self.repairs != MethodRepairs():
            install_method_repairs(self.original, self.repairs)

    def compute_loss(self) -> Tensor:
        """Return the learner's training loss on the probe's default tasks, including their embedding."""
        rounds = embed_rounds(self.learner, select_tasks(self.raw_rounds, DEFAULT_TASK_INDICES))
        return compute_training_loss(self.learner, rounds, torch.tensor(DEFAULT_TASK_INDICES))

    def detect_side_effects(self) -> list[StateEntry]:
        """Compute one training loss, record whether it has side effects, and return the entries that it changed."""
        initial_state = read_state(self.learner)
        with record_changes(self.learner) as changes:
            self.compute_loss()
        backbone_layers = {layer for backbone in get_profiles(self.learner) for layer in backbone.modules()}
        has_side_effects = any(
            entry.kind != "attribute" or isinstance(initial_state.get(entry), int | float)
            for entry in changes
            if self.learner.get_submodule(entry.layer_name) not in backbone_layers
        )
        if has_side_effects:
            self.original.traits = replace(self.original.traits, has_side_effects=True)
        return list(changes)

    def check_training(self) -> None:
        """Check that second derivatives are exact, and that the state dict holds all that evaluation reads."""
        with torch.no_grad():
            expected = self.compute_outputs(embed_rounds(self.learner, self.raw_rounds))
        initial_weights = map_tensors(Tensor.clone, self.learner.state_dict())
        self.learner.train()
        inexact_function = None
        unsaved_entries: list[StateEntry] = []
        with suppress(Exception), torch.enable_grad():  # A real batch may differ, and training reports its own error.
            unsaved_entries = [entry for entry in self.detect_side_effects() if not is_saved(self.learner, entry)]
            inexact_function = find_inexact_function(self.learner, self.compute_loss)
        if inexact_function:
            raise UsageError(
                f"{self.class_name} differentiates through its own gradient steps, but {inexact_function}."
            )
        if not unsaved_entries:
            return
        self.learner.eval().load_state_dict(initial_weights, strict=False)
        with torch.no_grad():
            actual = self.compute_outputs(embed_rounds(self.learner, self.raw_rounds))
        if not are_close(expected, actual, SAME_SHAPE_TOLERANCE):
            raise UsageError(f"{describe_unsaved_state(self.learner, unsaved_entries)}.")


def create_task_storage_error(learner: Learner[Any], changed_entries: Sequence[StateEntry]) -> UsageError:
    """Return the error for a learner whose predictions depend on what other tasks wrote to `changed_entries`."""
    location = ", ".join(f"self.{entry}" for entry in changed_entries) or "an object outside its state"
    return UsageError(
        f"{type(learner).__name__} stores information about a task in {location}, so its predictions depend on other "
        "tasks. Return that information from observe (or adapt), and read it in predict (or answer)."
    )


def probe_user_methods(learner: Learner[Any], family: Family, training: bool, is_first_probe: bool) -> None:
    """Probe a learner whose class has user-defined methods, and repair it in place.

    A learner that raises an exception on every probe episode is left to fail on real ones, with its own traceback.

    Args:
        learner: The learner.
        family: A family that it runs on.
        training: Whether to probe training mode too.
        is_first_probe: Whether evaluation mode has not been probed yet.

    Raises:
        UsageError: With the defect and its fix.
    """
    for rounds in generate_probe_rounds(family, learner.max_ways):
        with torch.no_grad():
            try:
                probe = _MethodProbe(learner, rounds)
                initial_weights = map_tensors(Tensor.clone, probe.learner.state_dict())
                changed_entries = probe.run_first_episode()
            except Exception:  # User code may raise any type. The next rounds are closer to the family's real ones.
                continue
            if is_first_probe:
                probe.check_constant_weights(initial_weights)
                probe.check_evaluation(changed_entries)
                probe.check_resized_queries(family)
        if training and learner.spec.feedback == "labels":
            probe.check_training()
        return
