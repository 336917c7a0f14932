"""Serializes the results of one evaluation to tensors and metadata, and reads them back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.protocol import Family
from tasksuite.runs.fingerprints import compute_fingerprint
from tasksuite.scoring.breakdown import collect_strata
from tasksuite.scoring.episode_scores import EpisodeScores
from tasksuite.scoring.rare_errors import allow_for_rare_errors
from tasksuite.scoring.results import Results, Row, get_estimate_fields
from tasksuite.scoring.sampling_units import SamplingUnits, read_sampling_units
from tasksuite.scoring.statistics import compute_estimate

_INFLUENCES = "unit influences/"  # The prefix of a metric's name in the key of its per-label influences.


def _copy_to_tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.copy())


def encode_results(results: Results) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Convert the results of one evaluation to tensors and JSON-compatible metadata.

    Metrics that have the same sampling units (the tasks or classes of their episodes) share one tensor of unit IDs.
    """
    tensors: dict[str, Tensor] = {}
    units_by_key: dict[str, SamplingUnits] = {}
    unit_keys: dict[str, str] = {}
    for row, sample in zip(results.rows, results.samples, strict=True):
        tensors[row.metric] = _copy_to_tensor(sample.values[0])
        for units, _, influences in sample.terms:
            key = next(
                (key for key, known in units_by_key.items() if known.equals(units)), f"unit ids/{len(units_by_key)}"
            )
            units_by_key[key] = units
            unit_keys[row.metric] = key
            if influences is not None:
                tensors[_INFLUENCES + row.metric] = _copy_to_tensor(influences[0])
    tensors |= {key: _copy_to_tensor(units.ids) for key, units in units_by_key.items()}
    return tensors, {"rows": results.records(), "notes": list(results.notes), "units": unit_keys}


def decode_results(tensors: Mapping[str, Tensor], metadata: Mapping[str, Any], cell: Family) -> Results:
    """Invert `encode_results`, or migrate the scores of format 1.

    Args:
        tensors: The stored tensors.
        metadata: The stored metadata.
        cell: The family that was scored. Format 1 stored no sampling units, so they are read from it.
    """
    if "units" not in metadata:
        return _migrate_format_1(tensors, metadata, cell)
    arrays = {key: tensor.numpy() for key, tensor in tensors.items()}
    units_by_key = {key: SamplingUnits(arrays[key]) for key in metadata["units"].values()}
    units = {metric: units_by_key[key] for metric, key in metadata["units"].items()}
    rows = [Row(**record) for record in metadata["rows"]]
    scores = {
        metric: EpisodeScores.create(arrays[metric], units.get(metric), arrays.get(_INFLUENCES + metric))
        for metric in (row.metric for row in rows)
    }
    return Results.create(rows, list(allow_for_rare_errors(scores).values()), metadata["notes"])


def _recover_units(records: list[dict[str, Any]], cell: Family) -> dict[str, SamplingUnits | None]:
    """Recompute each metric's sampling units (the tasks or classes of its episodes) from the family `cell`.

    Storage format 1 did not store them. A metric is omitted if `cell` no longer gives the episodes that were scored.
    """
    split = records[0]["split"]
    episode_count = records[0]["episodes"]
    try:
        units = read_sampling_units(cell, split, episode_count)
        if units is None:
            return {record["metric"]: None for record in records}
        if compute_fingerprint(cell, split) != records[0]["fingerprint"]:
            return {}
    except UsageError:  # The data have moved or changed.
        return {}
    strata = collect_strata(cell, split, episode_count)
    recovered: dict[str, SamplingUnits | None] = {}
    for record in records:
        _, separator, subset_name = record["metric"].partition("@")
        if subset_name in strata and strata[subset_name].sum() == record["episodes"]:
            recovered[record["metric"]] = units.select_episodes(strata[subset_name].numpy())
        elif not separator or record["episodes"] == episode_count:
            recovered[record["metric"]] = units.select_episodes(slice(record["episodes"]))
    return recovered


def _migrate_format_1(tensors: Mapping[str, Tensor], metadata: Mapping[str, Any], cell: Family) -> Results:
    """Load scores in storage format 1, and recompute their confidence intervals.

    The stored `ci95` covered only the variation over episodes, and not that over tasks or classes.
    """
    units = _recover_units(metadata["rows"], cell)
    scores = {}
    for record in metadata["rows"]:
        row_units = units.get(record["metric"], SamplingUnits.create_unknown(record["episodes"]))
        scores[record["metric"]] = EpisodeScores.create(tensors[record["metric"]].numpy(), row_units)
    samples = list(allow_for_rare_errors(scores).values())
    rows = [
        Row(**record | get_estimate_fields(compute_estimate(sample)))
        for record, sample in zip(metadata["rows"], samples, strict=True)
    ]
    return Results.create(rows, samples, metadata["notes"])
