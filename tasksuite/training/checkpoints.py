"""Writes a run's directory during training, and checks and restores it on resuming."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from tasksuite.core import atomic_io, output_files
from tasksuite.core.errors import UsageError
from tasksuite.core.versions import get_code_hash
from tasksuite.runs import migrations, provenance, records
from tasksuite.runs.records import Record
from tasksuite.runs.weight_migrations import migrate_weights
from tasksuite.training import distributed
from tasksuite.training.state_encoding import decode_state, encode_state
from tasksuite.training.trainer import Trainer

# These may change on resuming, as after running out of memory.
RESOURCE_OPTIONS = frozenset({"train.chunk", "train.device", "train.memory"})


@dataclass
class TrainingState:
    """The progress of a run, apart from the trainer's own tensors."""

    record: Record
    best_weights: dict[str, Tensor]
    best_score: float | None = None  # Higher is better.
    log: list[dict[str, float]] = field(default_factory=list)
    loss_sum: float = 0.0  # Over the steps since the last log entry.
    loss_count: int = 0
    scores: list[float] = field(default_factory=list)  # The selection score of each validation.


def list_differing_options(stored_record: Record, record: Record) -> list[str]:
    """Return the keys of `Record.get_settings()` in which the records differ, other than `RESOURCE_OPTIONS`."""
    keys = migrations.list_differing_keys(stored_record.get_settings(), record.get_settings())
    return [key for key in keys if key not in RESOURCE_OPTIONS]


def list_changed_inputs(stored_record: Record, record: Record) -> list[str]:
    """Return descriptions of the data and other inputs that have changed since `stored_record` was written."""
    changes = [name for name, value in stored_record.inputs.items() if record.inputs.get(name, value) != value]
    if stored_record.data != record.data:
        changes.insert(0, "the training or validation data")
    return changes


def describe_differences(stored_record: Record, record: Record, ignored_keys: Collection[str] = ()) -> str:
    """Describe the first few options in which the records differ. The text is empty if there are none."""
    stored_settings = stored_record.get_settings()
    settings = record.get_settings()
    differences = [
        f"{key} is {migrations.get_stored_option(stored_settings, key)} there and {settings.get(key)} here"
        for key in list_differing_options(stored_record, record)
        if key not in ignored_keys
    ]
    return "; ".join(differences[:3])


def _validate_options(directory: Path, stored_record: Record, record: Record) -> None:
    differences = describe_differences(stored_record, record)
    if not differences:
        return
    message = f"{directory} holds another run: {differences}. Choose a new directory, or repeat its command."
    is_longer = record.train["steps"] > stored_record.train["steps"]
    if stored_record.finished and is_longer and list_differing_options(stored_record, record) == ["train.steps"]:
        message += f" To continue it in a new directory, add: --extend {directory}"
    raise UsageError(message + _explain_version(stored_record, record))


def _explain_version(stored_record: Record, record: Record) -> str:
    if stored_record.version == record.version:
        return ""
    return (
        f" It was stored by tasksuite {stored_record.version}, whose defaults, splits or preprocessing may differ from "
        f"those of {record.version}; `tasksuite eval` still opens it."
    )


def _validate_provenance(directory: Path, stored_record: Record, record: Record) -> None:
    # Format 1 recorded no code hash. Such a run resumes, and stays labelled with its version.
    if get_code_hash(stored_record.version) and stored_record.version != record.version:
        raise UsageError(
            f"{directory} was trained by tasksuite {stored_record.version}, and this is {record.version}. Train into a "
            "new directory, or resume with that version. `tasksuite eval` still opens it."
        )
    code_changes = provenance.list_code_changes(stored_record.code, record.code)
    if code_changes:
        raise UsageError(
            f"{directory} was trained before a change to {', '.join(code_changes)}. Train into a new directory, or "
            "undo the change."
        )
    changed_inputs = list_changed_inputs(stored_record, record)
    if changed_inputs and stored_record.finished:
        raise UsageError(
            f"{directory} was trained on these inputs before they changed: {', '.join(changed_inputs)}. Choose a new "
            f"directory.{_explain_version(stored_record, record)}"
        )


def _validate_directory(directory: Path, record: Record, check_provenance: bool) -> None:
    if not (directory / records.RECORD_FILE).exists():
        output_files.validate_empty_directory(directory, records.RECORD_FILE)
        return
    stored_record = records.read_record(directory)
    _validate_options(directory, stored_record, record)
    if check_provenance:
        _validate_provenance(directory, stored_record, record)


@contextmanager
def lock_run_directory(directory: Path, record: Record, check_provenance: bool) -> Iterator[None]:
    """Lock a directory that is empty, or that holds the run that `record` describes.

    Args:
        directory: The run's directory.
        record: The record of the requested run.
        check_provenance: Whether to compare the library's version, the user's code and the inputs.

    Raises:
        UsageError: If the directory holds other files or another run, or is locked.
    """
    _validate_directory(directory, record, check_provenance)
    with atomic_io.lock_directory(directory, "training"):
        _validate_directory(directory, record, check_provenance)
        if not (directory / records.RECORD_FILE).exists():
            record.save(directory)
        yield


def _serialize_log(log: list[dict[str, float]]) -> bytes:
    return "".join(json.dumps(entry) + "\n" for entry in log).encode()


def is_run_complete(directory: Path) -> bool:
    """Return whether the directory holds all files of a finished run, so that none needs to be written."""
    try:
        atomic_io.load_tensors(directory / records.WEIGHTS_FILE)
    except atomic_io.CorruptFileError:
        return False
    return (directory / records.LOG_FILE).exists() and records.read_record(directory).finished


def validate_log(directory: Path, state: TrainingState) -> None:
    """Check that replacing the log loses nothing that the user added.

    Raises:
        UsageError: If the file is not a prefix of the checkpoint's log.
    """
    path = directory / records.LOG_FILE
    if path.is_file() and not _serialize_log(state.log).startswith(path.read_bytes().replace(b"\r\n", b"\n")):
        raise UsageError(f"{path} was modified after it was written and would be overwritten. Move or delete it.")


def save_checkpoint(directory: Path, trainer: Trainer, state: TrainingState) -> None:
    """Write the checkpoint, which suffices to resume, then the files derived from it, and the record last."""
    best_tensors = {f"best.{name}": tensor for name, tensor in state.best_weights.items()}
    tensors = trainer.get_state_tensors() | best_tensors
    metadata = {
        "record": state.record.model_dump(),
        "best": None,  # The format has this key, but the weights are stored as tensors.
        "best_score": state.best_score,
        "log": state.log,
        "losses": (state.loss_sum, state.loss_count),
        "scores": state.scores,
    }
    torch_state = trainer.optimizer.schedule.state_dict()
    if torch_state:
        metadata["torch_optim"] = encode_state(torch_state, "torch_optim", tensors)
    atomic_io.save_tensors(directory / records.CHECKPOINT_FILE, tensors, json.dumps(metadata))
    atomic_io.save_tensors(directory / records.WEIGHTS_FILE, state.best_weights, json.dumps(state.log))
    atomic_io.write_file(directory / records.LOG_FILE, _serialize_log(state.log))
    state.record.save(directory)


def _read_checkpoint(directory: Path | None) -> tuple[Path, dict[str, Tensor], str] | None:
    if directory is None:
        return None
    if records.read_record(directory).step == 0 and not (directory / records.CHECKPOINT_FILE).exists():
        return None
    return directory, *records.read_tensors(directory, records.CHECKPOINT_FILE)


def _select_tensors(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _load_state(trainer: Trainer, tensors: dict[str, Tensor]) -> bool:
    """Copy a checkpoint's tensors into `trainer`, and return whether their names and shapes match."""
    try:
        # The hooks of `load_state_dict` complete the weights of earlier formats.
        trainer.learner.load_state_dict(migrate_weights(trainer.learner, _select_tensors(tensors, "learner.")))
    except RuntimeError:
        return False
    for name, tensor in trainer.get_state_tensors().items():
        if name.startswith("learner."):
            continue
        if name not in tensors or tensors[name].shape != tensor.shape:
            return False
        tensor.copy_(tensors[name])
    return True


def restore_checkpoint(directory: Path | None, trainer: Trainer, is_extension: bool = False) -> TrainingState | None:
    """Load the checkpoint of rank 0 into `trainer`, and return its state, or `None` if there is no checkpoint.

    With `is_extension`, the checkpoint is that of a run of another length, and `trainer` keeps its own schedule.

    Raises:
        UsageError: If the checkpoint is damaged, or does not fit the learner.
    """
    checkpoint = distributed.broadcast_value(_read_checkpoint(directory))
    if checkpoint is None:
        return None
    directory, tensors, metadata_json = checkpoint
    if not _load_state(trainer, tensors):
        raise records.create_damaged_run_error(directory, f"{records.CHECKPOINT_FILE} does not fit this learner")
    metadata = json.loads(metadata_json)
    record = Record.model_validate(migrations.migrate_record(metadata["record"]))
    torch_state = decode_state(metadata.get("torch_optim"), tensors)
    if is_extension:
        trainer.optimizer.schedule.load_for_extension(torch_state, record.step)
    else:
        trainer.optimizer.schedule.load_state_dict(torch_state)
    trainer.steps = record.step
    trainer.mode = record.mode
    best_weights = migrate_weights(trainer.learner, _select_tensors(tensors, "best."))
    loss_sum, loss_count = metadata["losses"]
    scores = metadata.get("scores", [])
    return TrainingState(record, best_weights, metadata["best_score"], metadata["log"], loss_sum, loss_count, scores)
