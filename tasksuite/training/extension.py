"""Continues a finished run to more steps, as a new run. The finished run is only read."""

from pathlib import Path

from tasksuite.core import atomic_io
from tasksuite.core.errors import UsageError
from tasksuite.runs import provenance, records
from tasksuite.runs.records import Extension, Record
from tasksuite.training import checkpoints
from tasksuite.training.checkpoints import TrainingState
from tasksuite.training.trainer import Trainer

# They decide only when the run ends, so an extension may change them.
_LENGTH_OPTIONS = frozenset({"train.steps", "train.early_stopping", "train.min_delta", records.EXTENSIONS_KEY})


def _validate_source(source: Path, source_record: Record, record: Record) -> None:
    if not source_record.finished:
        raise UsageError(
            f"extend names {source}, which is unfinished: {source_record.step} of {source_record.train['steps']} "
            "steps. Repeat its command to finish it first."
        )
    if source_record.version != record.version:
        raise UsageError(
            f"extend names {source}, which tasksuite {source_record.version} trained, and this is {record.version}. "
            "Extend it with that version, or reuse its backbone through train.start."
        )
    differences = checkpoints.describe_differences(source_record, record, _LENGTH_OPTIONS)
    if differences:
        raise UsageError(f"extend names {source}, which has other options: {differences}. Repeat its options.")
    changes = provenance.list_code_changes(source_record.code, record.code)
    changes += checkpoints.list_changed_inputs(source_record, record)
    if changes:
        raise UsageError(
            f"extend names {source}, which was trained before a change to {', '.join(changes)}. Undo the change, or "
            "train a new run."
        )
    if record.train["steps"] <= source_record.step:
        raise UsageError(
            f"train.steps is {record.train['steps']}, and {source} already has {source_record.step} steps. Set steps "
            "to the new total."
        )


def list_extensions(source: Path, directory: Path | None, record: Record) -> list[Extension]:
    """Return the `extensions` of the run that `record` describes, if it continues the run in `source`.

    Raises:
        UsageError: If `source` is `directory`, or holds no finished run of the same experiment with fewer steps.
    """
    source_record = records.read_record(source)
    if directory is not None and directory.resolve().is_relative_to(source.resolve()):
        raise UsageError(f"out is {directory}, but the run in extend is never modified. Choose a directory outside it.")
    _validate_source(source, source_record, record)
    checksum = atomic_io.read_metadata(source / records.CHECKPOINT_FILE).get("sha256")
    if checksum is None:
        raise records.create_damaged_run_error(source, f"{records.CHECKPOINT_FILE} cannot be read")
    extension = Extension(step=source_record.step, planned_steps=source_record.train["steps"], checkpoint=checksum[:16])
    return [*source_record.extensions, extension]


def start_extension(source: Path | None, trainer: Trainer, record: Record) -> TrainingState:
    """Load the last checkpoint of `source`, which is `None` on ranks other than 0, as the start of the run `record`.

    Raises:
        UsageError: If the checkpoint is damaged.
    """
    mode = trainer.mode  # It was chosen for the new length.
    state = checkpoints.restore_checkpoint(source, trainer, is_extension=True)
    assert state is not None
    trainer.mode = mode
    state.record = record.model_copy(update=state.record.model_dump(include={"step", "best_step", "seconds"}))
    return state
