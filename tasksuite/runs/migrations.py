"""Upgrades of stored runs, predictors and studies to the current format.

Each function takes parsed JSON of any supported format and returns it in the current one. Opening a run or a predictor
never rewrites its files. A step states its values literally, so that a later change of a default cannot alter it.
"""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import PurePath
from typing import Any

from tasksuite.core.errors import UsageError

FORMAT = 2  # of runs, predictors and studies
JsonObject = dict[str, Any]

FORMAT_1_VERSION = "0.1.0"  # The only release that wrote format 1. Its score files do not name it.
# Options that format 1 lacked, with the values that their absence stands for when options are compared.
ADDED_OPTIONS: JsonObject = {
    "adapter_version": 1,
    "centring": "auto",
    "class_depth": None,
    "ink": "auto",
    "transductive": False,
    "trusted": [],
}


def validate_format(stored_format: object, location: object) -> None:
    """Check that this release can read `stored_format`, the format of the file or directory `location`.

    Raises:
        UsageError: If the format is unknown.
    """
    if stored_format not in range(1, FORMAT + 1):
        raise UsageError(
            f"{location} has format {stored_format}, and this release reads 1 to {FORMAT}. Upgrade tasksuite to read "
            "that storage format."
        )


def get_stored_option(stored_options: Mapping[str, Any], key: str) -> Any:
    """Return `stored_options[key]`, or the implied value if the option was added after they were written."""
    return stored_options.get(key, ADDED_OPTIONS.get(key.rpartition(".")[2]))


def list_differing_keys(stored_options: Mapping[str, Any], options: Mapping[str, Any]) -> list[str]:
    """Return the keys whose values differ between stored and current options."""
    return [key for key in {**options, **stored_options} if options.get(key) != get_stored_option(stored_options, key)]


def _migrate_user_data(record: JsonObject) -> None:
    """Update a format-1 `record` in place, so that the user's data are read as they were in training.

    Images keep the decoding of format 1. For other data, the old default `fit=crop` becomes `squeeze`, because only
    images may now have `crop`.
    """
    family_options = record["family_options"]
    for name, metadata in record.get("facts", {}).items():
        if metadata["inputs"]["kind"] == "pictures":
            metadata["inputs"]["format_1_decoding"] = True
            continue
        for key in ("fit", f"{PurePath(name).name}.fit"):  # The second is that of a mixture's member.
            if family_options.get(key) == "crop":
                family_options[key] = "squeeze"


def migrate_record(record: JsonObject) -> JsonObject:
    """Upgrade a run's record, as stored in `run.json`, in a checkpoint and in a predictor."""
    if record.get("format", 1) != 1:
        return record
    record = deepcopy(record)
    record["earlier"] = [migrate_record(previous_record) for previous_record in record.get("earlier", [])]
    record.setdefault("versions", {}).setdefault("tasksuite", FORMAT_1_VERSION)  # An untrained learner had none.
    _migrate_user_data(record)
    record["format"] = 2
    return record


def migrate_predictor(metadata: JsonObject) -> JsonObject:
    """Upgrade the metadata in a predictor's file, including its record.

    Raises:
        UsageError: If the format is unknown.
    """
    validate_format(metadata["predictor"], "The predictor")
    if metadata["predictor"] != 1:
        return metadata
    record = migrate_record(metadata["record"])
    if record["learner"] == "hausdorff":  # Its stored embeddings were computed under these settings.
        record["learner_options"] |= {"ink": "light", "centring": "pixel"}
    return metadata | {"predictor": 2, "record": record}
