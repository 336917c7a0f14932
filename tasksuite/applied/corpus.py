"""Loads tunes from music21's corpus, for the collections and composers that have many tunes."""

import logging
import re
import warnings
from collections.abc import Iterator
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import tasksuite as ts
from tasksuite import data
from tasksuite.applied.melody_target import quantize_tune

logger = logging.getLogger(__name__)

MAX_NOTE_COUNT = 128
_MIN_NOTE_COUNT = 8
_MAX_ABC_TUNE_COUNT = 100  # per collection
_MAX_SCORE_COUNT = 30  # per composer. A score takes ten times as long to parse as an ABC tune.
_ABC_TUNE = re.compile(r"^X:.*?(?=^X:|\Z)", re.DOTALL | re.MULTILINE)
_ESSEN_PREFIXES = "altdeu ballad boehme dva erk fink folkHaydn han irl kinder lot lux zuccal"
COLLECTION_PATTERNS = {
    **{f"essen-{prefix.lower()}": f"essenFolksong/{prefix}*.abc" for prefix in _ESSEN_PREFIXES.split()},
    "aird": "airdsAirs/*.abc",
    "fife": "miscFolk/americanfife*.abc",
    "northumbria": "miscFolk/northumbrian*.abc",
    "oneill": "oneills1850/*.abc",
    "ryan": "ryansMammoth/*.abc",
    "bach": "bach/bwv*.mxl",
    "monteverdi": "monteverdi/*.mxl",
    "palestrina": "palestrina/*.krn",
}


def _select_evenly[Item](items: list[Item], max_count: int) -> list[Item]:
    return [items[index] for index in np.unique(np.linspace(0, len(items) - 1, max_count).astype(int))]


def _parse_scores(pattern: str) -> Iterator[Any]:
    """Yield music21 scores that are evenly spaced through the corpus files that match `pattern`."""
    from music21 import common, converter

    paths = sorted(Path(common.getCorpusFilePath()).glob(pattern))
    if pattern.endswith(".abc"):
        texts = [text for path in paths for text in _ABC_TUNE.findall(path.read_text("utf-8", errors="replace"))]
        for text in _select_evenly(texts, _MAX_ABC_TUNE_COUNT):
            yield converter.parseData(text, format="abc")
    else:
        for path in _select_evenly(paths, _MAX_SCORE_COUNT):
            yield converter.parse(path, forceSource=True)


def _extract_melody(score: Any) -> np.ndarray | None:
    """Return the quantized melody of a music21 score, or None if it has fewer than `_MIN_NOTE_COUNT` notes.

    The melody is the highest pitch at each onset of the first part, without grace notes and chord symbols.
    """
    from music21 import harmony

    notes = [note for note in score.parts[0].flatten().notes if note.quarterLength and note.pitches]
    notes_by_onset = {
        float(note.offset): note
        for note in notes
        if not isinstance(note, harmony.Harmony) and (not note.tie or note.tie.type == "start")
    }
    if len(notes_by_onset) < _MIN_NOTE_COUNT:
        return None
    pitches = np.array([max(pitch.midi for pitch in note.pitches) for note in notes_by_onset.values()])
    return quantize_tune(np.array(list(notes_by_onset)), pitches, float(notes[-1].quarterLength), MAX_NOTE_COUNT)


def load_collection(name: str) -> Tensor:
    """Return the tunes of the collection `name`, of shape `tune MAX_NOTE_COUNT 2`. They are cached on disk.

    `name` is a key of `COLLECTION_PATTERNS`.

    Raises:
        UsageError: If music21 is not installed.
    """
    if find_spec("music21") is None:
        raise ts.UsageError(
            'The default tunes need music21. In the clone of tasksuite, run: pip install ".[music]". Or set '
            "family.data to a directory with one directory of MIDI files for each task."
        )

    def parse_collection() -> tuple[dict[str, Tensor], str]:
        logger.info("Parsing %s from music21's corpus into the cache.", name)
        with warnings.catch_warnings(action="ignore"):
            melodies = map(_extract_melody, _parse_scores(COLLECTION_PATTERNS[name]))
            tunes = [melody for melody in melodies if melody is not None]
        return {"tunes": torch.from_numpy(np.stack(tunes))}, ""

    tensors, _ = data.load_cached_tensors(f"music21-{version('music21')}-{name}", parse_collection)
    return tensors["tunes"]
