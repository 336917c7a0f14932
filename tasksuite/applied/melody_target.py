"""The target space of tunes: an autoregressive log-linear model of notes, whose weights a learner predicts."""

from math import prod

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

import tasksuite as ts

TICKS_PER_BEAT = 24
DURATIONS = (0, 3, 4, 6, 8, 9, 12, 16, 18, 24, 30, 36, 48, 60, 72, 96, 144)  # in ticks. The first ends the tune.
DURATION_COUNT = len(DURATIONS)
MIN_PITCH = 36  # The MIDI number of pitch 0.
PITCH_COUNT = 60
MIN_NOTE_COUNT = 2
_OCTAVE = 12  # semitones
_MAX_INTERVAL = 12  # Predicted intervals beyond this share one weight in each direction.
_MAX_CONTEXT_INTERVAL = 5  # The previous interval is clamped to this.
_INTERVAL_COUNT = 2 * _MAX_INTERVAL + 3
_NGRAM_ORDER_COUNT = 4
_MAX_RUN_LENGTH = 6
# The learner's outputs are these weights, flattened and concatenated in this order.
_WEIGHT_SHAPES = {
    "pitch": (PITCH_COUNT,),
    "first_pitch": (PITCH_COUNT,),
    "interval": (2 * _MAX_CONTEXT_INTERVAL + 1, _INTERVAL_COUNT),  # given the previous interval
    "scale": (_OCTAVE,),  # on the fraction of previous notes that are this many semitones lower, in any octave
    "interval_from_first": (_INTERVAL_COUNT,),
    "pitch_ngram": (_NGRAM_ORDER_COUNT + 1,),  # The last is on the distance from the mean pitch so far.
    "repeat": (_MAX_RUN_LENGTH,),  # on repeating the previous pitch, given the length of its run
    "duration": (DURATION_COUNT,),
    "duration_transition": (DURATION_COUNT, DURATION_COUNT),  # given the previous duration
    "common_time": (16, DURATION_COUNT),  # given the onset within four beats, in sixteenth notes
    "triple_time": (12, DURATION_COUNT),  # given the onset within three beats
    "duration_ngram": (_NGRAM_ORDER_COUNT,),
}


def quantize_tune(onsets: np.ndarray, pitches: np.ndarray, last_duration: float, note_count: int) -> np.ndarray:
    """Encode a melody as an element of `Tunes(note_count)`.

    Each note lasts until the next onset, and a pitch that is out of range is transposed by octaves.

    Args:
        onsets: The start of each note, in beats.
        pitches: The MIDI number of each note.
        last_duration: The duration of the last note, in beats.
        note_count: The length to which the tune is truncated or padded.

    Returns:
        A uint8 array of shape `note_count 2`.
    """
    ticks = np.append(np.diff(onsets), last_duration)[:note_count, None] * TICKS_PER_BEAT
    duration_indices = 1 + np.abs(np.log(np.maximum(ticks, 1) / DURATIONS[1:])).argmin(1)
    pitch_indices = pitches[:note_count] - MIN_PITCH
    pitch_classes = pitch_indices % _OCTAVE
    pitch_indices = np.where(pitch_indices < 0, pitch_classes, pitch_indices)
    pitch_indices = np.where(pitch_indices >= PITCH_COUNT, PITCH_COUNT - _OCTAVE + pitch_classes, pitch_indices)
    notes = np.stack([pitch_indices, duration_indices], 1)
    return np.pad(notes, ((0, note_count - len(notes)), (0, 0))).astype(np.uint8)


def _shift_right(values: Tensor) -> Tensor:
    """Return the previous value at each position of the last axis, with 0 at the first."""
    return pad(values, (1, 0))[..., :-1]


def _encode_one_hot(values: Tensor, class_count: int) -> Tensor:
    return (values[..., None] == torch.arange(class_count, device=values.device)).float()


def _count_ngrams(values: Tensor, one_hot_values: Tensor) -> Tensor:
    """Return n-gram counts over the preceding notes, as log(1 + count), of shape `... note order value`.

    For each order from 0 to 3, an entry counts how often that value has followed the same `order` values that precede
    the current note.
    """
    note_count = values.shape[-1]
    has_same_context = torch.ones(note_count, note_count, device=values.device).tril(-1).expand(*values.shape, -1)
    counts = [has_same_context @ one_hot_values]
    for _ in range(_NGRAM_ORDER_COUNT - 1):
        values = _shift_right(values)
        has_same_context = has_same_context * (values[..., None] == values[..., None, :])
        counts.append(has_same_context @ one_hot_values)
    return torch.stack(counts, -2).clamp(max=4).log1p()  # Unbounded counts would trap a sampled tune in a loop.


def _select_rows(table: Tensor, row_indices: Tensor) -> Tensor:
    """Look up `row_indices` in `table`, as a one-hot matrix product.

    `table` has shape `... row column`, `row_indices` has shape `... note`, and the result has shape `... note column`.
    """
    return _encode_one_hot(row_indices, table.shape[-2]).to(table.dtype) @ table


def _gather_columns(rows: Tensor, column_indices: Tensor) -> Tensor:
    """Gather along the last axis, after broadcasting the other axes of `rows` to those of `column_indices`."""
    return rows.expand(*column_indices.shape[:-1], -1).gather(-1, column_indices)


def _compute_interval_indices(start_pitches: Tensor) -> Tensor:
    """Return the index of the clamped interval from each of `start_pitches` to every pitch, of shape `... pitch`."""
    intervals = torch.arange(PITCH_COUNT, device=start_pitches.device) - start_pitches[..., None]
    return intervals.clamp(-_MAX_INTERVAL - 1, _MAX_INTERVAL + 1) + _MAX_INTERVAL + 1


def _compute_pitch_logits(weights: dict[str, Tensor], pitches: Tensor) -> Tensor:
    """Return the logits of each note's pitch given the previous notes, of shape `... note pitch`.

    `pitches` has shape `... note`.
    """
    dtype = weights["pitch"].dtype
    all_pitches = torch.arange(PITCH_COUNT, device=pitches.device)
    positions = torch.arange(pitches.shape[-1], device=pitches.device)
    previous_pitches = _shift_right(pitches)
    second_previous_pitches = _shift_right(previous_pitches)
    one_hot_pitches = _encode_one_hot(pitches, PITCH_COUNT)
    pitch_frequencies = (one_hot_pitches.cumsum(-2) - one_hot_pitches) / positions.clamp(min=1)[:, None]

    previous_intervals = torch.where(positions > 1, previous_pitches - second_previous_pitches, 0)
    context_indices = previous_intervals.clamp(-_MAX_CONTEXT_INTERVAL, _MAX_CONTEXT_INTERVAL) + _MAX_CONTEXT_INTERVAL
    interval_weights = _select_rows(weights["interval"], context_indices)
    logits = interval_weights.gather(-1, _compute_interval_indices(previous_pitches)) + weights["pitch"]
    logits = logits + _gather_columns(weights["interval_from_first"], _compute_interval_indices(pitches[..., :1]))

    class_intervals = (all_pitches - all_pitches[:_OCTAVE, None]) % _OCTAVE  # pitch_class pitch
    scale_weights = _gather_columns(weights["scale"], class_intervals.expand(*weights["scale"].shape[:-2], -1, -1))
    class_frequencies = pitch_frequencies.unflatten(-1, (-1, _OCTAVE)).sum(-2).to(dtype)
    logits = logits + 4 * class_frequencies @ scale_weights

    mean_pitches = pitch_frequencies @ all_pitches.float()
    distances_from_mean = (all_pitches - mean_pitches[..., None]).abs()[..., None, :] / 6
    # Adding 1 distinguishes pitch 0 from the padding before the first note.
    history_features = torch.cat([_count_ngrams(pitches + 1, one_hot_pitches), distances_from_mean], -2).to(dtype)
    logits = logits + (weights["pitch_ngram"][..., None] * history_features).sum(-2)

    run_starts = torch.where(previous_pitches != second_previous_pitches, positions, 0).cummax(-1).values
    run_lengths = (positions - run_starts).clamp(max=_MAX_RUN_LENGTH - 1)
    repeat_weights = _gather_columns(weights["repeat"], run_lengths[..., None])
    logits = logits + repeat_weights * _encode_one_hot(previous_pitches, PITCH_COUNT)
    return torch.where(positions[:, None] > 0, logits, weights["first_pitch"])


def _compute_duration_logits(weights: dict[str, Tensor], durations: Tensor) -> Tensor:
    """Return the logits of each note's duration given the previous notes, of shape `... note duration`.

    `durations` holds indices into `DURATIONS`, and has shape `... note`.
    """
    device = durations.device
    onsets = _shift_right(torch.tensor(DURATIONS, device=device)[durations].cumsum(-1)) * 4 // TICKS_PER_BEAT
    logits = weights["duration"] + _select_rows(weights["duration_transition"], _shift_right(durations))
    logits = logits + _select_rows(weights["common_time"], onsets % 16)
    logits = logits + _select_rows(weights["triple_time"], onsets % 12)
    ngram_counts = _count_ngrams(durations, _encode_one_hot(durations, DURATION_COUNT))
    logits = logits + (weights["duration_ngram"][..., None] * ngram_counts).sum(-2)
    is_too_short = torch.arange(durations.shape[-1], device=device)[:, None] < MIN_NOTE_COUNT
    is_end = torch.arange(DURATION_COUNT, device=device) == 0
    return logits.masked_fill(is_too_short & is_end, -1e4)


def _compute_logits(outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pitch and duration logits of each note of `y`, given the previous notes."""
    flat_weights = outputs.split([prod(shape) for shape in _WEIGHT_SHAPES.values()], -1)
    weights = {  # A vector becomes a matrix of one row, which broadcasts over the notes.
        name: values.unflatten(-1, (1, *shape)[-2:])
        for (name, shape), values in zip(_WEIGHT_SHAPES.items(), flat_weights, strict=True)
    }
    pitches, durations = y.long().unbind(-1)
    return _compute_pitch_logits(weights, pitches), _compute_duration_logits(weights, durations)


def _compute_tune_nll(prediction: ts.Prediction, key: ts.Key) -> Tensor:
    """Return the negative log-likelihood of each entire tune, of shape `task item`."""
    return -prediction.log_prob(key.y)


def compute_note_nll(prediction: ts.Prediction, key: ts.Key) -> Tensor:
    """Return the negative log-likelihood of each tune in nats per note, of shape `task item`."""
    note_counts = (key.y[..., 1] > 0).sum(-1)
    return -prediction.log_prob(key.y) / note_counts.clamp(min=1)


class Tunes(ts.Target):
    """Tunes of shape `note 2`: a pitch above `MIN_PITCH` and an index into `DURATIONS`. Both are 0 after the end.

    The outputs are the weights of a log-linear model of each note given the previous ones, so the likelihood is exact.

    Args:
        note_count: The maximum number of notes in a tune.
    """

    def __init__(self, note_count: int) -> None:
        self.note_count = note_count
        super().__init__((note_count, 2), np.uint8, sum(map(prod, _WEIGHT_SHAPES.values())))

    def __repr__(self) -> str:
        return f"tunes of {self.note_count} notes"

    def log_prob(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Return the log-probability of the tunes `y`: of each note's pitch and duration, and of the end marker.

        `outputs` holds the weights of the autoregressive model. A duration index of 0 marks the end.
        """
        pitch_logits, duration_logits = _compute_logits(outputs, y)
        pitches, durations = y.long().unbind(-1)
        pitch_log_probs = _gather_columns(pitch_logits.log_softmax(-1), pitches[..., None])[..., 0]
        duration_log_probs = _gather_columns(duration_logits.log_softmax(-1), durations[..., None])[..., 0]
        is_note = durations > 0
        is_note_or_end = ~_shift_right(~is_note)
        return (pitch_log_probs * is_note + duration_log_probs * is_note_or_end).sum(-1)

    def _decode_notes(self, outputs: Tensor, noise: Tensor) -> Tensor:
        """Decode a tune autoregressively: each note is the argmax of its logits plus `noise`.

        `noise` broadcasts to the shape `... note (pitch + duration)`. Zeros give greedy decoding, and Gumbel noise
        gives a sample.
        """
        y = outputs.new_zeros(*noise.shape[:-1], 2, dtype=torch.uint8)
        outputs = outputs.expand(*noise.shape[:-2], -1)
        is_playing = outputs.new_ones((), dtype=torch.bool)
        for position in range(self.note_count):
            prefix_logits = torch.cat(_compute_logits(outputs, y[..., : position + 1, :]), -1)
            logits = prefix_logits[..., position, :] + noise[..., position, :]
            note = torch.stack([part.argmax(-1) for part in logits.split([PITCH_COUNT, DURATION_COUNT], -1)], -1)
            is_playing = is_playing & (note[..., 1:] > 0)
            y[..., position, :] = note * is_playing
        return y

    def point(self, outputs: Tensor) -> Tensor:
        """Return the greedily decoded tune."""
        return self._decode_notes(outputs, outputs.new_zeros(*outputs.shape[:-1], self.note_count, 1))

    def draw(self, outputs: Tensor, stream: ts.Stream) -> Tensor:
        """Sample a tune from the predicted distribution, by the Gumbel-max trick."""
        return self._decode_notes(outputs, stream.each(self.note_count).each(PITCH_COUNT + DURATION_COUNT).gumbel())

    def encode(self, y: Tensor) -> Tensor:
        """Return a feature vector for each tune in `y`.

        It holds the scaled square roots of the frequencies of the pitches, pitch classes, intervals and durations, and
        then the tune's length as a fraction of `note_count`.
        """
        pitches, durations = y.long().unbind(-1)
        intervals = pitches - torch.cat([pitches[..., :1], pitches[..., :-1]], -1)
        one_hot_features = [
            _encode_one_hot(pitches, PITCH_COUNT),
            _encode_one_hot(pitches % _OCTAVE, _OCTAVE),
            _encode_one_hot(intervals.clamp(-_MAX_INTERVAL, _MAX_INTERVAL) + _MAX_INTERVAL, 2 * _MAX_INTERVAL + 1),
            _encode_one_hot(durations, DURATION_COUNT),
        ]
        is_note = (durations > 0)[..., None]
        frequencies = (torch.cat(one_hot_features, -1) * is_note).sum(-2) / is_note.sum(-2).clamp(min=1)
        return torch.cat([3 * frequencies.sqrt(), is_note.float().mean(-2)], -1)

    def metrics(self) -> tuple[ts.Metric, ...]:
        return ts.Metric("nll", _compute_tune_nll, False, perfect=0.0), ts.Metric("nll_note", compute_note_nll, False)
