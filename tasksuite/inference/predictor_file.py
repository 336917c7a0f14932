"""The file of a saved predictor: safetensors, with JSON metadata."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from torch import Tensor

from tasksuite.core import atomic_io, output_files
from tasksuite.core.errors import UsageError
from tasksuite.families.user_data.preprocessors import Preprocessor
from tasksuite.readers.table_schema import TableSchema
from tasksuite.runs import migrations
from tasksuite.runs.records import Record, Run, serialize_learner_options


class PredictorMetadata(BaseModel):
    """Everything in a predictor's file except its tensors."""

    predictor: int  # The format version.
    record: Record
    member: str  # The label of the run's family that the predictor uses.
    roles: dict[str, Any]  # The column roles.
    tasks: list[str]  # The task of each labelled example.
    labels: list[str]  # The class of each labelled example; empty in regression.
    unlabelled: list[str] = []  # The task of each unlabelled example.
    described: list[str] = []  # The classes that have a description.
    preprocessor: Preprocessor | None = None  # The run's, completed on the support. None in format 1.
    table_schema: TableSchema | None = None  # The run's, extended on the support. None in format 1.


def create_predictor_record(run: Run) -> Record:
    """Return the record of `run` as a predictor stores it: with the current learner options and no history."""
    # The names of the training tasks may identify people, and a predictor does not need them.
    metadata = {name: dataset.model_copy(update={"splits": {}}) for name, dataset in run.record.facts.items()}
    learner_options = serialize_learner_options(run.learner, run.mixture)
    return run.record.model_copy(update={"learner_options": learner_options, "facts": metadata, "earlier": []})


def read_predictor_file(path: Path) -> tuple[dict[str, Tensor], PredictorMetadata]:
    """Return the tensors in `path`, and its metadata in the current format.

    Raises:
        UsageError: If the file is missing, damaged, not a predictor, or of a newer format.
    """
    if not path.exists():
        raise UsageError(f"The predictor file {path} is missing. Check the path, or create it with predict --save.")
    try:
        tensors, text = atomic_io.load_tensors(path)
        return tensors, PredictorMetadata.model_validate(migrations.migrate_predictor(json.loads(text)))
    except atomic_io.CorruptFileError as error:
        cause = str(error)
    except json.JSONDecodeError, AttributeError, KeyError, TypeError, ValidationError:
        cause = "its metadata do not describe a predictor"
    raise UsageError(f"{path} is not a predictor that `save` wrote, or is damaged: {cause}.")


def _is_predictor_file(path: Path) -> bool:
    try:
        read_predictor_file(path)
    except UsageError:
        return False
    return True


def validate_predictor_path(path: Path) -> None:
    """Raise a UsageError unless `path` can be written, and is new or holds an intact predictor."""
    if path.exists() and not _is_predictor_file(path):
        raise UsageError(f"{path} exists, and is not a predictor. Choose another name.")
    output_files.validate_output_file(path, "predict --save", lambda _: True)
