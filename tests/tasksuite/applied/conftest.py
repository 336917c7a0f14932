import mido
import numpy as np
import pandas as pd
import pytest
from PIL import Image

CLASS_NAMES = [f"kind {letter}" for letter in "abcdefghijklmnopqrst"]  # Their hashes put some in every split.
TICKS_PER_BEAT = 96


@pytest.fixture
def write_masked_images(tmp_path):
    """Write FSS-1000's layout: each 40 x 30 image has a rectangle of its class's colour on grey noise."""

    def write_dataset(relative_path="shapes", class_names=CLASS_NAMES, image_count=3, mask_value=255):
        for name in class_names:
            directory = tmp_path / relative_path / name
            directory.mkdir(parents=True)
            rng = np.random.default_rng(CLASS_NAMES.index(name))
            colour = rng.permutation([255, 0, rng.integers(256)])
            for index in range(image_count):
                pixels = rng.integers(110, 140, (30, 40, 3), np.uint8)
                mask = np.zeros((30, 40), np.uint8)
                top = rng.integers(15)
                left = rng.integers(20)
                mask[top : top + 14, left : left + 18] = mask_value
                pixels[mask > 0] = colour
                Image.fromarray(pixels).save(directory / f"{index}.jpg", quality=95)
                Image.fromarray(mask).convert("L" if mask_value > 1 else "RGB").save(directory / f"{index}.png")
        return tmp_path / relative_path

    return write_dataset


@pytest.fixture
def ratings_directory(tmp_path):
    """41 users who rated 300 films. Each likes one of four genres, except user 40, who likes all."""
    rng = np.random.default_rng(0)
    genres = np.array(["Action", "Comedy", "Drama", "Horror"])
    titles = [f"Film {index} ({1960 + index // 5})" for index in range(300)]
    films = pd.DataFrame({"movieId": range(300), "title": titles})
    films["genres"] = genres[films.movieId % 4]
    rows = [
        (user, film, 5.0 if film % 4 == user % 4 or user == 40 else 2.0, 1000 + time)
        for user in range(41)
        for time, film in enumerate(rng.permutation(300))
    ]
    ratings = pd.DataFrame(rows, columns=["userId", "movieId", "rating", "timestamp"])
    directory = tmp_path / "cinema"
    directory.mkdir()
    films.to_csv(directory / "movies.csv", index=False)
    ratings.to_csv(directory / "ratings.csv", index=False)
    return directory


@pytest.fixture
def graded_programs():
    """Four questions of 24 programs, each graded on whether it loops and whether it prints."""
    rows = []
    for question in (1, 2, 3, 10):
        for index in range(24):
            has_loop = index % 2
            has_print = index // 2 % 2
            lines = [f"def f{question}(x):", f"    y = {index}"]
            if has_loop:
                lines += ["    for each in x:", "        y += each"]
            if has_print:
                lines.append("    print(y)")
            program = "\n".join([*lines, "    return y"])
            grades = {"It has a loop": "Yes" if has_loop else "no", "It prints": has_print}
            rows.append({"Question": f"q{question}", "program": program, **grades})
    return pd.DataFrame(rows)


@pytest.fixture
def write_midi():
    """Write a MIDI file from tracks, which are lists of (start, duration, pitch, channel) in beats."""

    def write_file(path, *tracks):
        midi_file = mido.MidiFile(ticks_per_beat=TICKS_PER_BEAT)
        for notes in tracks:
            events = []
            for start, duration, pitch, channel in notes:
                events += [(start, 70, pitch, channel), (start + duration, 0, pitch, channel)]
            track = midi_file.add_track()
            previous_tick = 0
            for time, velocity, pitch, channel in sorted(events):
                tick = round(TICKS_PER_BEAT * time)
                delta = tick - previous_tick
                track.append(mido.Message("note_on", note=pitch, channel=channel, velocity=velocity, time=delta))
                previous_tick = tick
        path.parent.mkdir(parents=True, exist_ok=True)
        midi_file.save(path)
        return path

    return write_file


@pytest.fixture
def midi_directory(tmp_path, write_midi):
    """Collections of 30 tunes, which alternate between low and fast, and high and slow."""
    for collection_index, name in enumerate(CLASS_NAMES):
        rng = np.random.default_rng(collection_index)
        min_pitch, duration = (62, 1) if collection_index % 2 else (50, 0.25)
        for tune_index in range(30):
            pitches = min_pitch + rng.integers(5, size=10)
            notes = [(position * duration, duration, int(pitch), 0) for position, pitch in enumerate(pitches)]
            write_midi(tmp_path / "songs" / name / f"{tune_index}.mid", notes)
    return tmp_path / "songs"
