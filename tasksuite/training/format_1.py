"""Resumes runs in storage format 1, the first version, although defaults and checksums have changed since."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from tasksuite.core.errors import UsageError
from tasksuite.core.versions import get_code_hash
from tasksuite.families.user_data.capabilities import HasMetadata
from tasksuite.families.user_data.image_preprocessor import ImagePreprocessor
from tasksuite.protocol import Family, get_base_family, get_capability
from tasksuite.readers.image_files import compute_cache_key
from tasksuite.runs import records
from tasksuite.runs.config import ExperimentConfig
from tasksuite.runs.mixture import Mixture, build_mixture
from tasksuite.runs.records import Record
from tasksuite.sampling.pool_family import PoolBacked


def read_format_1_record(directory: Path | None) -> Record | None:
    """Return the record of the run in `directory` if it was created in format 1, and otherwise `None`."""
    if directory is None or not (directory / records.RECORD_FILE).exists():
        return None
    record = records.read_record(directory)
    return None if get_code_hash(record.version) else record


def _get_cropping_options(options: Mapping[str, Any], record: Record) -> dict[str, Any]:
    """Return each stored `fit=crop`, the default of format 1, that `options` do not override."""
    return {
        key: value
        for key, value in record.family_options.items()
        if key.rpartition(".")[2] == "fit" and value == "crop" and options.keys().isdisjoint({key, "fit"})
    }


def _apply_format_1_metadata(family: Family, record: Record) -> Family:
    """Return `family` with the image decoding and the checksum that its data had in the format-1 run `record`.

    Format 1's checksum covered only some items of a list. A family that is not a user's data set is unchanged.
    """
    dataset = get_capability(family, HasMetadata)
    if dataset is None:
        return family
    stored_checksum = record.facts[dataset.name].content
    metadata = dataset.metadata.model_copy()
    if isinstance(metadata.inputs, ImagePreprocessor):
        metadata.inputs = metadata.inputs.model_copy(update={"format_1_decoding": True})
    if metadata.content:
        pool = cast(PoolBacked, dataset.with_metadata(metadata)).pool("all")
        if compute_cache_key([pool.checksum, *pool.names]) == stored_checksum:
            metadata.content = stored_checksum
    return family if metadata == dataset.metadata else cast(Family, dataset.with_metadata(metadata))


def apply_format_1_defaults(config: ExperimentConfig, record: Record) -> ExperimentConfig:
    """Return `config` with its families built as they were for the format-1 run that `record` describes."""
    if config.mixture.name != record.family:
        return config
    # Format 1 interpreted more arrays as images, so `fit` may be rejected. Resuming then reports what differs.
    with suppress(UsageError):
        cropped = build_mixture(config.mixture, **_get_cropping_options(config.family_options, record))
        members = tuple(_apply_format_1_metadata(get_base_family(family), record) for family in cropped.members)
        return replace(config, mixture=build_mixture(Mixture(members, cropped.weights), **cropped.get_options()))
    return config
