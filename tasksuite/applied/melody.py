"""Few-shot generation of melodies in the style of a collection or composer."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

import tasksuite as ts
from tasksuite import reading, samplers, spaces
from tasksuite.applied import corpus, midi
from tasksuite.applied.melody_target import DURATIONS, MIN_PITCH, TICKS_PER_BEAT, Tunes, compute_note_nll
from tasksuite.options import Count, Natural

if TYPE_CHECKING:
    from matplotlib.figure import FigureBase

_COLUMN_COLOURS = {"support": "#0072b2", "queries": "#777777", "samples": "#009e73"}
_MAX_PLOTTED_TUNES = 4  # in a column


def _list_midi_files(source: Any) -> list[reading.File]:
    files = [file for file in reading.collect_files(source) if file.name.lower().endswith(midi.SUFFIXES)]
    if not files:
        raise ts.UsageError(f"There are no MIDI files in {source}. Their names end in .mid or .midi.")
    return files


def _get_task_names(files: list[reading.File]) -> list[str]:
    """Return the name of each file's directory, which is "" at the top level."""
    return reading.derive_task_names(file.name.rpartition("/")[0] for file in files)


def _read_midi_collections(path: str, note_count: int) -> dict[str, list[np.ndarray]]:
    files = _list_midi_files(path)
    collections = defaultdict(list)
    for file, name in zip(files, _get_task_names(files), strict=True):
        collections[name].append(midi.read_tune(file, note_count))
    collections.pop("", None)
    if not collections:
        raise ts.UsageError(f"{path} has no directories of MIDI files. Give each collection or composer one.")
    return collections


def _serialize_transposed(tune: np.ndarray) -> bytes:
    """Serialize `tune` with pitches relative to its first note, so that its transpositions give equal bytes."""
    pitches, durations = tune.T
    return ((pitches - pitches[0]) * (durations > 0)).tobytes() + durations.tobytes()


@lru_cache(maxsize=2)
def _load_collections(path: str | None, signature: str, note_count: int) -> dict[str, np.ndarray]:
    """Return the distinct tunes of each collection.

    A tune that repeats, even transposed, is kept only in the first collection in alphabetical order.

    `path` is None for music21's corpus. `signature` only invalidates the cache.
    """
    if path is None:
        collections = {
            name: list(corpus.load_collection(name)[:, :note_count].numpy()) for name in corpus.COLLECTION_PATTERNS
        }
    else:
        collections = _read_midi_collections(path, note_count)
    tune_keys = set[bytes]()
    distinct_tunes = defaultdict(list)
    for name in sorted(collections):
        for tune in collections[name]:
            tune_key = _serialize_transposed(tune)
            if tune_key not in tune_keys:
                tune_keys.add(tune_key)
                distinct_tunes[name].append(tune)
    return {name: np.stack(tunes) for name, tunes in distinct_tunes.items()}


@lru_cache(maxsize=6)
def _build_pool(path: str | None, signature: str, note_count: int, names: tuple[str, ...]) -> ts.Pool:
    collections = _load_collections(path, signature, note_count)
    tunes = [torch.from_numpy(collections[name]) for name in names]
    items = torch.cat(tunes).short()  # A pool would scale uint8 items as pixels.
    return ts.Pool(items, torch.tensor(list(map(len, tunes))), names)


@dataclass(frozen=True)
class Melody(ts.Pooled, reading.Splits):
    """Generates tunes in the style of a few from one collection or composer. By default, on music21's corpus."""

    shots: Natural = 4
    queries: Count = 4
    """The number of query tunes in an episode."""
    length: Annotated[int, Field(ge=1, le=corpus.MAX_NOTE_COUNT)] = 32
    """The number of notes to which each tune is truncated, up to 128."""
    data: reading.Location | None = None
    """Your tunes: a directory or zip with one directory of MIDI files for each task."""

    suffix = ".mid"

    @property
    def spec(self) -> ts.Spec:
        return ts.Spec(spaces.NO_INPUT, Tunes(self.length))

    @property
    def dataset_id(self) -> object:
        """A value that identifies the data set: the path of the MIDI files, or None for music21's corpus."""
        return self.data

    @cached_property
    def _path_and_signature(self) -> tuple[str | None, str]:
        """The path of the MIDI files, or None for music21's corpus, and a cache key that changes with the files."""
        return (None, "") if self.data is None else (str(self.data), reading.compute_path_signature(self.data))

    def pool(self, split: str) -> ts.Pool:
        names = self.select_names(split, _load_collections(*self._path_and_signature, self.length))
        return _build_pool(*self._path_and_signature, self.length, names)

    def dealing(self) -> samplers.Sampler:
        """Return the episode sampler, which draws the support and query tunes from one collection."""
        return samplers.Even(1, self.shots, self.queries)

    def episodes(self, split: str, indices: Any) -> ts.Round:
        """Return episodes whose targets are the pool's tunes, and whose inputs are all 0."""
        support, query, _ = self.sample_indexed_episodes(split, indices)
        pool = self.pool(split)
        support_y = pool.take(support.x).to(torch.uint8)
        query_y = pool.take(query.x).to(torch.uint8)
        return ts.Round.labelled(torch.zeros_like(support.x), support_y, torch.zeros_like(query.x), query_y)

    def read(self, source: Any, answered: bool) -> ts.Given:
        """Read MIDI files as a support or as queries to score. Each directory is a task."""
        files = _list_midi_files(source)
        y = torch.from_numpy(np.stack([midi.read_tune(file, self.length) for file in files]))
        task_names = _get_task_names(files)
        x = torch.zeros(len(y), dtype=torch.int64)
        return ts.Given(x, y, list(map(str, files)), task_names if any(task_names) else None, has_directory_tasks=True)

    def answers(self, prediction: ts.Prediction, queries: ts.Given) -> list[ts.Answer]:
        """Return the negative log-likelihood of each query given the support, in nats per note."""
        assert queries.y is not None
        note_nlls = compute_note_nll(prediction, ts.Key(queries.y[None], torch.ones(1, len(queries.y))))
        return [ts.Answer(name, nll) for name, nll in zip(queries.names, note_nlls[0].tolist(), strict=True)]

    def written(self, examples: Tensor) -> bytes:
        """Return the bytes of a MIDI file that plays the generated `examples`, of shape `tune note 2`."""
        return midi.encode_tunes(examples)

    def paint(self, figure: FigureBase, view: ts.Shown) -> bool:
        """Draw piano rolls of the support, of the queries and of samples from any prediction."""
        support, query, key = view.episode
        tunes_by_column = {"support": support.y[0], "queries": key.y[0]}
        if view.prediction is not None:
            stream = ts.Stream.of("samples", torch.arange(query.x.shape[1])[None])
            tunes_by_column["samples"] = view.prediction.sample(stream)[0]
        row_count = min(_MAX_PLOTTED_TUNES, max(map(len, tunes_by_column.values())))
        panels = figure.subplots(row_count, len(tunes_by_column), sharey=True, squeeze=False)
        for column_axes, (name, tunes) in zip(panels.T, tunes_by_column.items(), strict=True):
            column_axes[0].set_title(name, fontsize="medium")
            for axes, tune in zip(column_axes, tunes.long(), strict=False):
                pitches, duration_indices = tune[tune[:, 1] > 0].T
                beats = torch.tensor(DURATIONS)[duration_indices] / TICKS_PER_BEAT
                onsets = beats.cumsum(0) - beats
                axes.barh(MIN_PITCH + pitches, 0.9 * beats, 1, onsets, color=_COLUMN_COLOURS[name])
        for axes in panels.flat:
            axes.tick_params(labelsize=6)
        figure.supxlabel("beats", fontsize="small")
        figure.supylabel("MIDI pitch", fontsize="small")
        return True
