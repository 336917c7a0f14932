import json

import pytest
import torch

import tasksuite as ts
from tasksuite.scoring.statistics import compute_estimate
from tasksuite.studies.score_files import decode_results, encode_results


def encode_format_1(results, **changed_fields):
    """Format 1 has no sampling units, and its `ci95` is the interval over episodes."""
    records = results.records()
    for record in records:
        record["ci95"] = record.pop("ci95_episodes")
        del record["sampling_units"], record["stored_by"]
        record.update(changed_fields)
    tensors = {row.metric: torch.from_numpy(scores) for row, scores in zip(results, results.scores, strict=True)}
    return tensors, {"rows": records, "notes": []}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"online": 10}, {"ways": 5, "train_classes": 5}])
def test_round_trip_keeps_every_interval(options):
    family = ts.family("glyphs", **options)
    results = ts.evaluate("nearest", family, split="train", episodes=60, all_metrics=True)
    tensors, metadata = encode_results(results)
    decoded = decode_results(tensors, json.loads(json.dumps(metadata)), family)
    assert [compute_estimate(sample).ci95 for sample in decoded.samples] == [row.ci95 for row in results]


@pytest.mark.parametrize("name", ["glyphs", "line"])
def test_format_1_recovers_ci95_from_the_family(name):
    results = ts.evaluate("nearest", name, episodes=100, all_metrics=True)
    assert decode_results(*encode_format_1(results), ts.family(name)).rows == results.rows


def test_format_1_of_other_episodes_has_only_the_episode_interval():
    results = ts.evaluate("nearest", "glyphs", episodes=100)
    decoded = decode_results(*encode_format_1(results, fingerprint="changed"), ts.family("glyphs"))
    assert (decoded[0].ci95, decoded[0].ci95_episodes) == (None, results[0].ci95_episodes)
    assert compute_estimate(decoded.samples[0]).ci95 is None
