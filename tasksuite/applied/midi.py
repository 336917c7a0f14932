"""Converts between MIDI files and quantized tunes."""

from dataclasses import dataclass
from io import BytesIO

import mido
import numpy as np
from torch import Tensor

import tasksuite as ts
from tasksuite import reading
from tasksuite.applied.melody_target import DURATIONS, MIN_NOTE_COUNT, MIN_PITCH, TICKS_PER_BEAT, quantize_tune

SUFFIXES = ".mid", ".midi"
MAX_FILE_BYTES = 2**23
_PERCUSSION_CHANNEL = 9
_CHORD_TOLERANCE = 1 / 16  # Notes whose onsets are within this many beats form one chord.


@dataclass(order=True)
class _Note:
    start: float  # beats
    end: float
    pitch: int


def _extract_notes(midi_file: mido.MidiFile) -> list[_Note]:
    """Return the notes of all tracks, except percussion, in order of onset."""
    notes = []
    for track in midi_file.tracks:
        time = 0.0
        sounding_notes: dict[tuple[int, int], _Note] = {}
        for message in track:
            time += message.time / midi_file.ticks_per_beat
            if message.type not in ("note_on", "note_off") or message.channel == _PERCUSSION_CHANNEL:
                continue
            key = message.channel, message.note
            if key in sounding_notes:
                sounding_notes.pop(key).end = time
            if message.type == "note_on" and message.velocity:
                sounding_notes[key] = _Note(time, time, message.note)
                notes.append(sounding_notes[key])
    return sorted(notes)


def _extract_top_line(notes: list[_Note]) -> list[_Note]:
    """Return the melody: the highest note of each chord, unless a higher note overlaps more than half of it."""
    line = notes[:1]
    for note in notes[1:]:
        previous = line[-1]
        if note.start - previous.start <= _CHORD_TOLERANCE:
            if note.pitch > previous.pitch:
                line[-1] = _Note(previous.start, note.end, note.pitch)
        elif note.pitch >= previous.pitch or previous.end <= (note.start + note.end) / 2:
            line.append(note)
    return line


def read_tune(file: reading.File, note_count: int) -> np.ndarray:
    """Return the melody (the highest voice) of a MIDI file as `quantize_tune` encodes it, of shape `note_count 2`.

    Raises:
        UsageError: If the file is too large, is corrupt, has SMPTE timing, or has fewer than two notes.
    """
    content = reading.read_file_bytes(file, MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ts.UsageError(f"{file} exceeds the limit of {MAX_FILE_BYTES >> 20} MiB for a MIDI file. Remove it.")
    try:
        midi_file = mido.MidiFile(file=BytesIO(content))
    except Exception as error:  # mido raises many types, including a bare Exception.
        cause = str(error).rstrip(".") or "it is truncated"
        raise ts.UsageError(f"{file} is not a valid MIDI file: {cause}. Replace or remove it.") from None
    if midi_file.ticks_per_beat <= 0:
        raise ts.UsageError(f"{file} measures time in SMPTE frames, and not in beats. Save it again with a tempo.")
    line = _extract_top_line(_extract_notes(midi_file))
    if len(line) < MIN_NOTE_COUNT:
        raise ts.UsageError(f"{file} has fewer than {MIN_NOTE_COUNT} melody notes, not counting percussion. Remove it.")
    onsets = np.array([note.start for note in line])
    pitches = np.array([note.pitch for note in line])
    return quantize_tune(onsets, pitches, line[-1].end - line[-1].start, note_count)


def encode_tunes(tunes: Tensor) -> bytes:
    """Return the bytes of a MIDI file that plays `tunes`, of shape `tune note 2`.

    The instrument is a piano at 120 beats per minute, with a rest of four beats between tunes.
    """
    track = mido.MidiTrack([mido.MetaMessage("set_tempo", tempo=mido.bpm2tempo(120))])
    rest_ticks = 0
    for notes in tunes.tolist():
        for pitch, duration_index in notes:
            if duration_index == 0:
                continue
            track.append(mido.Message("note_on", note=MIN_PITCH + pitch, velocity=80, time=rest_ticks))
            track.append(mido.Message("note_off", note=MIN_PITCH + pitch, time=DURATIONS[duration_index]))
            rest_ticks = 0
        rest_ticks = 4 * TICKS_PER_BEAT
    buffer = BytesIO()
    mido.MidiFile(type=0, ticks_per_beat=TICKS_PER_BEAT, tracks=[track]).save(file=buffer)
    return buffer.getvalue()
