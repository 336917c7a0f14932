"""The melody family, its target space, and its MIDI and corpus readers."""

from itertools import product

import mido
import pytest
import torch

import tasksuite as ts
from tasksuite import reading
from tasksuite.applied import corpus, midi
from tasksuite.applied.melody_target import DURATION_COUNT, DURATIONS, MIN_PITCH, PITCH_COUNT, Tunes
from tasksuite.scoring.statistics import compute_ci95

# The end of a tune, and then every pitch with every duration.
ALL_NOTES = torch.tensor([(0, 0), *product(range(PITCH_COUNT), range(1, DURATION_COUNT))], dtype=torch.uint8)


def decode_notes(tune):
    """Return the MIDI pitch and the duration in beats of each note."""
    return [(MIN_PITCH + pitch, DURATIONS[duration] / 24) for pitch, duration in tune.tolist() if duration]


def read_notes(path):
    (file,) = reading.collect_files(path)
    return decode_notes(midi.read_tune(file, 8))


@pytest.fixture
def outputs():
    return ts.Stream.of("weights", 0).each(Tunes(1).outputs).normal().float()[None, None]


def test_next_note_probabilities_sum_to_one(outputs):
    prefix = ALL_NOTES[[300, 500, 300]]
    continuations = torch.cat([prefix.expand(len(ALL_NOTES), -1, -1), ALL_NOTES[:, None]], 1)[None]
    marginal = Tunes(4).log_prob(outputs.expand(-1, len(ALL_NOTES), -1), continuations).logsumexp(1)
    assert float(marginal) == pytest.approx(float(Tunes(3).log_prob(outputs, prefix[None, None])), abs=1e-3)


def test_score_function_has_zero_mean_under_samples(outputs):
    samples = Tunes(3).draw(outputs, ts.Stream.of("draws", torch.arange(4000)[None]))
    Tunes(3).log_prob(outputs.requires_grad_().expand(-1, 4000, -1), samples).mean().backward()
    assert outputs.grad.abs().max() < 0.12


def test_top_line_excludes_chords_accompaniment_and_percussion(write_midi, tmp_path):
    melody = [(0, 2, 72, 0), (2, 0.5, 74, 0), (3, 1.5, 110, 0)]
    accompaniment = [(0.02, 1, 60, 1), (1, 1, 64, 1), (2, 1, 55, 1)]
    percussion = [(2.5, 1, 80, 9)]
    path = write_midi(tmp_path / "a.mid", melody, accompaniment, percussion)
    assert read_notes(path) == [(72, 2), (74, 1), (86, 1.5)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "corrupt",
    [lambda content: b"", lambda content: content[:30], lambda content: b"RIFF" + content[4:]],
    ids=["empty", "truncated", "wrong header"],
)
def test_error_names_the_corrupt_file(midi_directory, corrupt):
    path = midi_directory / "kind c/2.mid"
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(ts.UsageError, match=r"kind c/2\.mid is not a valid MIDI file"):
        ts.family("melody", data=midi_directory).validate_split("test")


@pytest.mark.slow
@pytest.mark.parametrize("learner", ["cnp", "transformer"])
def test_trained_learner_generates_and_scores_tunes_in_the_support_style(midi_directory, learner, cli, tmp_path):
    family = ts.family("melody", data=midi_directory, length=8, shots=2, queries=2)
    assert ts.check_family(family)
    run = ts.train(family, learner, tmp_path / "run", steps=80, options={"train.val_episodes": 4, "train.shots": "0,2"})
    zero_shot_nlls, two_shot_nlls = ts.evaluate(run, shots=[0, 2], episodes=60).only("nll").scores
    improvements = zero_shot_nlls - two_shot_nlls
    assert improvements.mean() > compute_ci95(improvements)

    (midi_directory / "kind a").rename(tmp_path / "support")  # Its tunes are low and fast.
    assert cli("generate run --support support --out new --count 4")[0] == 0
    notes = [note for number in range(1, 5) for note in read_notes(tmp_path / f"new/{number}.mid")]
    assert sum(pitch < 60 and duration == 0.25 for pitch, duration in notes) > len(notes) / 2

    assert cli("generate run --support support --out all.mid --count 4")[0] == 0
    beat_count = sum(duration for _, duration in notes) + 3 * 4
    assert mido.MidiFile(tmp_path / "all.mid").length == pytest.approx(beat_count / 2)
    assert "exists" in cli("generate run --support support --out all.mid")[2]

    queries = [tmp_path / "new/1.mid", midi_directory / "kind b/0.mid"]
    same_style, other_style = ts.predict(run, tmp_path / "support", queries)
    assert same_style.prediction < other_style.prediction
    assert len(ts.show(run).axes) == 6


@pytest.mark.slow
def test_corpus_melody_merges_ties_and_omits_grace_notes_and_chord_symbols():
    converter = pytest.importorskip("music21.converter")
    score = converter.parseData('X:1\nM:4/4\nL:1/4\nK:G\n"G"G2 {a}F E-|E z [CE] D/2D/2|G A B c|', format="abc")
    notes = decode_notes(corpus._extract_melody(score))
    assert notes[:6] == [(67, 2), (66, 1), (64, 3), (64, 1), (62, 0.5), (62, 0.5)]


@pytest.mark.slow
def test_corpus_collection_has_many_tunes():
    pytest.importorskip("music21")
    assert len(corpus.load_collection("fife")) > 50
