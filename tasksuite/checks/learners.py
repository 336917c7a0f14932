"""Checks of invariants 4 to 7 on a learner. Each raises `InvariantError` on failure, or `NotApplicable` to skip."""

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium.spaces import Box, Space
from torch import Tensor

from tasksuite.checks.report import InvariantError, NotApplicable
from tasksuite.core.errors import UsageError
from tasksuite.core.rng import Stream
from tasksuite.predictions import Prediction
from tasksuite.protocol import PER_WAY_FIELDS, Evidence, Family, Key, Learner, PackedRounds, Query, Round
from tasksuite.protocol.pixels import Pixels
from tasksuite.protocol.runner import embed_round, map_tensors, play
from tasksuite.runs.factory import AnyLearner
from tasksuite.runs.fingerprints import collect_rounds
from tasksuite.runs.learner_probe import probe_learner

_TASK_COUNT = 3
_MAX_ROUND_COUNT = 6
_SEEDS = torch.arange(_TASK_COUNT)
_MAX_ENUMERATED_IMAGES = 2**12
_MAX_TESTED_WAYS = 12


def _sample_rounds(family: Family, first_index: int = 0) -> list[Round]:
    """Return a few rounds. A supervised episode gains a second round, whose support is the first round's queries."""
    rounds = collect_rounds(family, "test", range(first_index, first_index + _TASK_COUNT))[:_MAX_ROUND_COUNT]
    if len(rounds) > 1 or family.spec.feedback == "rewards":
        return rounds
    support, query, key = rounds[0]
    second_support = Evidence.labelled(query.x, key.y, query.mask, query.ways)
    return [*rounds, Round(second_support._replace(descriptions=support.descriptions), query, key)]


def _sample_other_rounds(family: Family) -> list[Round]:
    """Return rounds of a second batch of test tasks, disjoint from the default batch of `_sample_rounds`."""
    return _sample_rounds(family, first_index=_TASK_COUNT)


def _flatten_prediction(prediction: Prediction, key: Key, seeds: Tensor) -> Tensor:
    """Return each query's log-probability, point prediction and one sample, with the shape `task item value`."""
    stream = Stream.of("check", seeds[:, None].expand(key.reward.shape))
    outputs = (prediction.log_prob(key.y), prediction.point(), prediction.sample(stream))
    return torch.cat([output.reshape(*key.reward.shape, -1).double() for output in outputs], -1)


def _compute_outputs(
    learner: AnyLearner, rounds: list[Round], seeds: Tensor = _SEEDS, uses_learner_unroll: bool = False
) -> list[Tensor]:
    """Return each round's flattened prediction, of shape `task item value`, with zeros at padded queries.

    By default the learner's `observe` and `predict` are called in turn, even if it overrides `unroll`.
    """
    packed_rounds = PackedRounds.from_rounds([embed_round(learner, round_) for round_ in rounds])
    unroll = type(learner).unroll if uses_learner_unroll else Learner.unroll
    prediction = unroll(learner, seeds, packed_rounds)
    key_fields = zip(*(round_.key for round_ in rounds), strict=True)
    key = Key(*(torch.cat(field, 1) for field in key_fields))
    outputs = _flatten_prediction(prediction, key, seeds) * packed_rounds.query.mask[..., None]
    return list(outputs.split(packed_rounds.query_lengths, 1))


def _assert_close(actual: Sequence[Tensor], expected: Sequence[Tensor], message: str) -> None:
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        if not torch.allclose(expected_tensor, actual_tensor, rtol=1e-4, atol=1e-4):
            raise InvariantError(message)


def _select_last_item[Message: (Query, Key)](message: Message) -> Message:
    fields = message._asdict()
    return message._replace(**{name: field[:, -1:] for name, field in fields.items() if name not in PER_WAY_FIELDS})


def _prepend_items[Message: (Evidence, Query, Key)](message: Message, prefix: Message) -> Message:
    """Return `message` with the items of `prefix` before its own. Its per-way fields are unchanged."""
    item_fields = {
        name: torch.cat([getattr(prefix, name), field], 1)
        for name, field in message._asdict().items()
        if name not in PER_WAY_FIELDS
    }
    return message._replace(**item_fields)


def _amplify_inputs[Message: (Evidence, Query)](message: Message) -> Message:
    """Move floating-point inputs far from their distribution, so that any influence on other items is visible."""
    return message._replace(x=message.x * 3 + 1) if message.x.is_floating_point() else message


def skip_privileged_learner(learner: AnyLearner, family: Family) -> None:
    """Skip a check, because a privileged learner receives task information that the invariants would forbid."""
    raise NotApplicable("The learner sets `privileged`, so it may use hidden task information. Results are marked.")


def check_causality(learner: AnyLearner, family: Family) -> None:
    """Check that `unroll` uses no evidence of later rounds, and equals `observe` and `predict` in turn."""
    rounds = _sample_rounds(family)
    other_rounds = _sample_other_rounds(family)
    expected = _compute_outputs(learner, rounds, uses_learner_unroll=True)
    for prefix_length in range(1, len(rounds)):
        replaced_rounds = [
            round_._replace(support=other_round.support)
            for round_, other_round in zip(rounds[prefix_length:], other_rounds[prefix_length:], strict=False)
        ]
        actual = _compute_outputs(learner, rounds[:prefix_length] + replaced_rounds, uses_learner_unroll=True)
        _assert_close(
            actual[:prefix_length],
            expected[:prefix_length],
            "In `unroll`, a prediction changed with targets that are disclosed only later. Mask the later rounds.",
        )
    _assert_close(
        _compute_outputs(learner, rounds), expected, "`unroll` disagrees with calling `observe` and `predict` in turn."
    )


def check_query_independence(learner: AnyLearner, family: Family) -> None:
    """Check that the last query's prediction is the same alone, with its own queries, and with another task's."""
    if learner.transductive:
        raise NotApplicable("The learner sets `transductive`, so its queries may interact. Results are marked.")

    def compute_last_outputs(rounds: list[Round]) -> list[Tensor]:
        return [outputs[:, -1] for outputs in _compute_outputs(learner, rounds)]

    rounds = _sample_rounds(family)
    single_query_rounds = [
        Round(support, _select_last_item(query), _select_last_item(key)) for support, query, key in rounds
    ]
    extended_rounds = [
        Round(support, _prepend_items(query, _amplify_inputs(other_round.query)), _prepend_items(key, other_round.key))
        for (support, query, key), other_round in zip(single_query_rounds, _sample_other_rounds(family), strict=True)
    ]
    expected = compute_last_outputs(rounds)
    for modified_rounds in (single_query_rounds, extended_rounds):
        _assert_close(
            compute_last_outputs(modified_rounds),
            expected,
            "A prediction changed with the other queries. Compute no statistics over them (as batch norm does), "
            "or set `transductive = True`.",
        )


def _probe_if_transductive(learner: AnyLearner, family: Family) -> None:
    """Probe a transductive learner's backbones, as evaluation does before it scores the learner.

    If a backbone mixes the items of a batch, `probe_learner` sets `learner.traits.mixes_batch_items`, so that each task
    is embedded in a separate batch without padding.
    """
    if learner.transductive:
        probe_learner(learner, family)


def _pad_round(round_: Round, padding: Round, max_ways: int | None) -> Round:
    """Prepend the items of `padding` as masked items, and append one masked way if the learner allows it."""
    added_way_count = 0 if round_.query.ways.shape[1] in (0, max_ways) else 1
    ways = torch.nn.functional.pad(round_.query.ways, (0, added_way_count))
    descriptions = round_.support.descriptions
    descriptions = torch.cat([descriptions, descriptions[:, :added_way_count]], 1)
    false_mask = torch.zeros_like(padding.support.mask)
    support_padding = _amplify_inputs(padding.support)._replace(mask=false_mask, unlabelled=false_mask)
    query_padding = _amplify_inputs(padding.query)._replace(mask=torch.zeros_like(padding.query.mask))
    return Round(
        _prepend_items(round_.support, support_padding)._replace(ways=ways, descriptions=descriptions),
        _prepend_items(round_.query, query_padding)._replace(ways=ways),
        _prepend_items(round_.key, padding.key),
    )


def check_padding_invariance(learner: AnyLearner, family: Family) -> None:
    """Check that masked support items, queries and ways change no prediction."""
    _probe_if_transductive(learner, family)
    rounds = _sample_rounds(family)
    padded_rounds = [
        _pad_round(round_, other_round, learner.max_ways)
        for round_, other_round in zip(rounds, _sample_other_rounds(family), strict=True)
    ]
    expected = _compute_outputs(learner, rounds)
    actual = [
        padded_outputs[:, -outputs.shape[1] :]
        for outputs, padded_outputs in zip(expected, _compute_outputs(learner, padded_rounds), strict=True)
    ]
    _assert_close(
        actual, expected, "A prediction changed with padding. Respect `evidence.mask`, `query.mask` and `ways`."
    )


def check_task_independence(learner: AnyLearner, family: Family) -> None:
    """Check that a task's predictions are the same alone and in a batch."""
    _probe_if_transductive(learner, family)
    rounds = _sample_rounds(family)
    actual = _compute_outputs(learner, map_tensors(lambda tensor: tensor[-1:], rounds), _SEEDS[-1:])
    expected = [outputs[-1:] for outputs in _compute_outputs(learner, rounds)]
    _assert_close(
        actual,
        expected,
        "A prediction changed with the other tasks of the batch. Reduce over items only, and sample from `seeds`.",
    )


def _copy_weights(learner: AnyLearner) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in (*learner.named_parameters(), *learner.named_buffers())}


def check_stateless_evaluation(learner: AnyLearner, family: Family) -> None:
    """Check that evaluation changes no parameter or buffer, and no prediction on a repeated episode."""
    advice = "Keep all information about a task in the state that `observe` returns."
    initial_weights = _copy_weights(learner)
    rounds = _sample_rounds(family)
    expected = _compute_outputs(learner, rounds)
    play(learner, family.episodes("test", range(_TASK_COUNT, 2 * _TASK_COUNT)))
    changed_names = [
        name
        for name, tensor in _copy_weights(learner).items()
        if name not in initial_weights or not torch.equal(tensor, initial_weights[name])
    ]
    if changed_names:
        raise InvariantError(f"Evaluation changed {', '.join(changed_names)}. {advice}")
    _assert_close(
        _compute_outputs(learner, rounds),
        expected,
        f"The same episode was predicted differently after another. {advice}",
    )


def check_immutable_state(learner: AnyLearner, family: Family) -> None:
    """Check that `observe` leaves the state that it receives, and every earlier state, unchanged."""
    support, query, key = embed_round(learner, _sample_rounds(family)[1])
    other_support = embed_round(learner, _sample_other_rounds(family)[1]).support
    initial_state = learner.init(_SEEDS)
    state = learner.observe(initial_state, support)
    expected = _flatten_prediction(learner.predict(state, query), key, _SEEDS)
    learner.observe(initial_state, other_support)
    learner.observe(state, other_support)
    _assert_close(
        [_flatten_prediction(learner.predict(state, query), key, _SEEDS)],
        [expected],
        "Observing other evidence changed the predictions of an earlier state. Return a new state, and store nothing.",
    )


def _create_integration_grid(space: Space[Any], center: Tensor) -> tuple[Tensor, Tensor | float]:
    """Return a quadrature grid over `space`: target values of shape `point ...`, and the volume around each.

    The grid is densest at `center`, the predicted target.
    """
    value_count = center.numel()
    if isinstance(space, Pixels) and space.levels**value_count <= _MAX_ENUMERATED_IMAGES:
        levels = torch.arange(space.levels, dtype=torch.uint8)
        return torch.cartesian_prod(*[levels] * value_count).view(-1, *space.shape), 1.0
    if not isinstance(space, Box) or space.shape not in ((1,), (2,)):
        raise NotApplicable(
            f"Cannot integrate a density over the targets {space}. This check needs 1 or 2 real values, or an image "
            f"space of at most {_MAX_ENUMERATED_IMAGES:,} distinct images."
        )
    # The spacing of `sinh` is fine near the center and still reaches the tails.
    offsets = 1e-4 * torch.linspace(-16, 16, 2001).sinh() if value_count == 1 else torch.linspace(-5, 5, 161).sinh()
    (widths,) = torch.gradient(offsets)
    grid_offsets = torch.cartesian_prod(*[offsets] * value_count).view(-1, value_count)
    grid_widths = torch.cartesian_prod(*[widths] * value_count).view(-1, value_count)
    return center + grid_offsets, grid_widths.prod(1)


def check_density_normalization(learner: AnyLearner, family: Family) -> None:
    """Check by numerical integration that the predicted density of one query integrates to 1."""
    if learner.traits.has_bounded_log_prob:
        raise NotApplicable("The learner's `log_prob` is declared a lower bound, so it need not integrate to 1.")
    prediction = play(learner, family.episodes("test", [0])).predictions[0]
    targets, measures = _create_integration_grid(family.spec.targets, prediction.point()[0, 0])
    repeated_prediction = map_tensors(
        lambda tensor: tensor[:, :1].expand(-1, len(targets), *tensor.shape[2:]), prediction
    )
    integral = float((repeated_prediction.log_prob(targets[None])[0].double().exp() * measures).sum())
    if not abs(integral - 1) < 0.05:  # It is also true for NaN.
        raise InvariantError(
            f"The learner's predicted density integrates to {integral:.3g} instead of 1, so its nll is not comparable. "
            "Normalise `log_prob`."
        )


def check_other_sizes(learner: AnyLearner, family: Family) -> None:
    """Check that the learner gives valid predictions at more and fewer ways and shots than the family's."""
    default_ways, default_shots = family.size
    if default_shots is None:
        raise NotApplicable("Each episode of this family samples its own ways and shots.")
    min_ways = None if default_ways is None else 2
    max_ways = None if default_ways is None else min(learner.max_ways or _MAX_TESTED_WAYS, _MAX_TESTED_WAYS)
    for ways, shots in ((min_ways, default_shots + 2), (max_ways, 1)):
        try:
            cell = family.with_size(ways, shots)
            cell.validate_split("test")
        except UsageError:
            continue
        if learner.spec.prior != cell.spec.prior and not learner.state_dict():  # Evaluation also rebuilds it.
            if learner.objection(cell.spec):
                continue
            learner = type(learner)(cell.spec, learner.options)
        _check_size(learner, cell, ways, shots)


def _check_size(learner: AnyLearner, cell: Family, ways: int | None, shots: int) -> None:
    """Check that `learner` runs on the resized family `cell`, without NaN, and with normalized class probabilities."""
    size = f"{ways or 'no'} ways and {shots} shots"
    try:
        transcript = play(learner, cell.episodes("test", range(_TASK_COUNT)))
        targets = transcript.rounds[-1].key.y
        prediction = transcript.predictions[-1]
        total_probability = sum(prediction.log_prob(torch.full_like(targets, way)).exp() for way in range(ways or 0))
    except (RuntimeError, IndexError) as error:
        raise InvariantError(
            f"The learner fails at {size} ({error}). Size its outputs by `ways`, or declare its limit in `max_ways`."
        ) from None
    if prediction.log_prob(targets).isnan().any():
        raise InvariantError(f"The learner predicts a NaN log-probability at {size}.")
    if ways and not torch.allclose(torch.as_tensor(total_probability), torch.ones(()), atol=1e-4):
        raise InvariantError(f"At {size} the probabilities of the valid ways do not sum to 1. Use `Categorical.among`.")


# The number of the invariant, the claim that a report shows, and the check.
CHECKS = (
    (4, "later targets change no prediction", check_causality),
    (5, "queries do not inform each other", check_query_independence),
    (5, "padding changes no prediction", check_padding_invariance),
    (5, "tasks do not inform each other", check_task_independence),
    (6, "evaluation changes nothing", check_stateless_evaluation),
    (6, "states are immutable", check_immutable_state),
    (7, "its density sums to one", check_density_normalization),
    (7, "it runs at other ways and shots", check_other_sizes),
)
