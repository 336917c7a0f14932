"""Stored runs. A run's directory holds a JSON record, the best weights, a checkpoint and the training log."""

import json
import logging
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from torch import Tensor, nn

from tasksuite.core import atomic_io, registry
from tasksuite.core.errors import UsageError
from tasksuite.core.hashing import hash_content
from tasksuite.core.versions import get_code_hash, get_library_version
from tasksuite.families.user_data.metadata import DatasetMetadata
from tasksuite.nn.feature_versions import use_stored_version
from tasksuite.options import OBJECT_PREFIX, as_dict, group_options
from tasksuite.protocol import Family
from tasksuite.runs import migrations, models, provenance
from tasksuite.runs.factory import remove_group_prefix
from tasksuite.runs.mixture import Mixture
from tasksuite.runs.models import Model
from tasksuite.runs.restoration import resolve_trusted_reference, restore_mixture
from tasksuite.runs.unused_options import refuse_unused_overrides
from tasksuite.runs.weight_migrations import migrate_weights

logger = logging.getLogger(__name__)

CodePaths = str | PathLike[str] | Iterable[str | PathLike[str]]
GradientMode = Literal["eager", "traced", "compiled"]

FORMAT = migrations.FORMAT
RECORD_FILE = "run.json"
WEIGHTS_FILE = provenance.WEIGHTS_FILE
CHECKPOINT_FILE = "checkpoint.safetensors"
LOG_FILE = "log.jsonl"
EXTENSIONS_KEY = "extend"  # in `Record.get_settings`


class Extension(BaseModel):
    """A finished run from whose last checkpoint a run continued, under the schedule of its own `train.steps`."""

    model_config = ConfigDict(extra="forbid")

    step: int
    """The finished run's last step."""
    planned_steps: int
    """Its `train.steps`, which determined the schedule up to `step`."""
    checkpoint: str
    """The hash of its last checkpoint."""


class Record(BaseModel):
    """The content of `run.json`. The field names are its keys."""

    model_config = ConfigDict(extra="forbid")

    format: int = FORMAT
    family: str
    family_version: int
    family_options: dict[str, Any]
    facts: dict[str, DatasetMetadata] = {}
    """The splits and preprocessing of each of the user's data sets, by family name."""
    data: list[int] = []
    """The checksums of the train and val splits of the user's data sets."""
    learner: str
    learner_options: dict[str, Any]
    train: dict[str, Any]
    left_out: dict[str, int] = {}
    """The sizes of the training classes that were excluded as too small for an episode."""
    caveats: list[str] = []
    """Warnings about the training data, such as that they are a partial copy."""
    earlier: list[Record] = []
    """The runs from which the backbone was inherited through `train.start`."""
    versions: dict[str, str] = Field(default_factory=lambda: {"tasksuite": get_library_version()})
    code: provenance.Signatures = {}
    """The signatures of the components that the user wrote."""
    inputs: dict[str, str] = {}
    """The hashes of the other inputs, such as the run in `train.start`."""
    mode: GradientMode = "eager"
    """How the meta-gradient is computed."""
    step: int = 0
    best_step: int = 0
    seconds: float = 0.0
    stop_reason: str | None = Field(default=None, exclude_if=lambda reason: reason is None)
    """Why the run finished before `train.steps`, if it did."""
    extensions: list[Extension] = Field(default=[], exclude_if=operator.not_)
    """The finished runs that this one continues, oldest first."""

    @property
    def finished(self) -> bool:
        """Whether the run has taken all of its training steps, or was stopped by a callback."""
        return self.stop_reason is not None or bool(self.step == self.train["steps"])

    @property
    def version(self) -> str:
        """The version of the library that started the run."""
        return self.versions.get("tasksuite", "unknown")

    def get_settings(self) -> dict[str, Any]:
        """Return everything that must be equal to resume the run, under the names that error messages show."""
        settings: dict[str, Any] = {
            "family": self.family,
            "family version": self.family_version,
            "learner": self.learner,
        }
        if self.extensions:
            latest = self.extensions[-1]
            settings[EXTENSIONS_KEY] = f"checkpoint {latest.checkpoint} of step {latest.step}"
        for name, metadata in self.facts.items():
            settings[f"the checksum of {name}'s splits and scaling"] = metadata.compute_checksum()
        groups = {"family": self.family_options, "learner": self.learner_options, "train": self.train}
        for group, options in groups.items():
            settings |= {f"{group}.{key}": value for key, value in options.items()}
        return settings

    def save(self, directory: Path) -> None:
        """Write the record atomically to `run.json` in `directory`."""
        atomic_io.write_file(directory / RECORD_FILE, serialize_record(self.model_dump(mode="json")).encode())


def _compute_checksum(content: Mapping[str, Any]) -> str:
    """Return the hash of a run record's JSON `content`, without its own `checksum` entry."""
    return hash_content(json.dumps({key: value for key, value in content.items() if key != "checksum"}))


def serialize_record(content: dict[str, Any]) -> str:
    """Return the JSON text of a record, with a checksum so that a corrupted digit is not read as a valid option."""
    return json.dumps(content | {"checksum": _compute_checksum(content)}, indent=2, ensure_ascii=False) + "\n"


def _describe_object(value: Any) -> str:
    """Return the string that a record stores in place of `value`, which JSON cannot represent."""
    if isinstance(value, PathLike):
        return str(value)
    description = OBJECT_PREFIX + type(value).__name__
    if isinstance(value, nn.Module):  # A module's `repr` lists its layers, so its hash distinguishes architectures.
        description += f" {hash_content(repr(value), length=8)}"
    return description


def serialize_options(options: Any) -> dict[str, Any]:
    """Convert a dict or dataclass of options to JSON values. An object, such as a network, becomes a description."""
    values = options if isinstance(options, dict) else as_dict(options)
    return json.loads(json.dumps(values, default=_describe_object))


def serialize_learner_options(model: Model, mixture: Mixture) -> dict[str, Any]:
    """Return the learner options of `model` as a record stores them: JSON values, with absolute paths."""
    options = serialize_options(models.get_learner_options(model, mixture))
    return {key: registry.make_absolute(value) for key, value in options.items()}


@dataclass(frozen=True, repr=False)
class Run:
    """A trained learner, with the weights that scored best on validation. `train` and `load` return one.

    Attributes:
        mixture: The training families. A single family is a mixture of one; see also `family`.
        learner: The trained learner, or for several families a module that holds one per set of spaces.
        record: The options, versions and progress that `run.json` stores.
        log: The loss and validation metrics at each validation step.
        path: The run's directory, or `None` if it is not stored.
        earlier: The families on which the backbone was trained before this run, through `train.start`.
        code_warnings: The changes to the user's code since training, found when the run was loaded.
    """

    mixture: Mixture
    learner: Model
    record: Record
    log: list[dict[str, float]]
    path: Path | None = None
    earlier: tuple[Mixture, ...] = ()
    code_warnings: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"Run(family={self.family!r}, path={self.path!r})"

    @property
    def family(self) -> Family | Mixture:
        """The training family, or the mixture if there are several."""
        return self.mixture.unwrap()

    @property
    def warnings(self) -> tuple[str, ...]:
        """How the library and the user's code differ from those that trained the run."""
        return _list_version_warnings(self.record) + self.code_warnings

    def with_options(self, options: Mapping[str, Any]) -> Run:
        """Return a run with the same weights and other learner options, such as more inner steps.

        Args:
            options: Learner options. The prefix `learner.` is optional.

        Raises:
            UsageError: If an option is invalid, or changes the shapes of the weights.
        """
        options = remove_group_prefix(options, "learner")
        if not options:
            return self
        learner_class = type(models.list_learners(self.learner)[0])
        retained_options = _drop_overridden_options(models.get_learner_options(self.learner, self.mixture), options)
        weights = self.learner.state_dict()
        with use_stored_version(weights):
            model = models.build_model(learner_class, self.mixture, {**retained_options, **options})
        _load_weights(model, self.record, weights, options)
        return replace(self, learner=model)


def _drop_overridden_options(options: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` without the keys in `overrides`. An override `KEY` also removes each member's `LABEL.KEY`."""
    return {
        key: value for key, value in options.items() if key not in overrides and key.rpartition(".")[2] not in overrides
    }


def _list_version_warnings(record: Record) -> tuple[str, ...]:
    if record.version == get_library_version():
        return ()
    warning = f"This run was stored by tasksuite {record.version}, and not by this version, {get_library_version()}."
    if not get_code_hash(record.version) and any(".py:" in str(value) for value in record.get_settings().values()):
        warning += " That version stored no hash of your code, so edits to it cannot be detected."
    return (warning,)


def _list_code_warnings(record: Record, mixture: Mixture, model: Model) -> tuple[str, ...]:
    changes = provenance.list_code_changes(record.code, provenance.sign_components(mixture, model))
    if not changes:
        return ()
    return (f"This run was trained before a change to {', '.join(changes)}. Its weights now run with the new code.",)


def create_damaged_run_error(directory: Path, cause: object) -> UsageError:
    """Return the error for a run whose files in `directory` cannot be read because of `cause`."""
    return UsageError(
        f"The run in {directory} is damaged: {cause}. Restore it from a backup, or train into a new directory."
    )


def read_record(directory: Path) -> Record:
    """Read the record of the run in `directory`, migrated to the current format.

    Raises:
        UsageError: If `directory` holds no run, or the record is damaged or has an unknown format.
    """
    path = directory / RECORD_FILE
    if not path.is_file():
        problem = f"has no {RECORD_FILE}" if directory.is_dir() else "is not a directory"
        raise UsageError(f"{directory} {problem}, so it is not a run. Name the directory that `train --out` created.")

    def create_error(cause: str) -> UsageError:
        return create_damaged_run_error(directory, f"{RECORD_FILE} {cause}")

    try:
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise create_error("is not a JSON object")
        migrations.validate_format(content.get("format", 1), directory)
        checksum = _compute_checksum(content)
        if content.pop("checksum", checksum) != checksum:
            raise create_error("does not match its checksum (if you edited it on purpose, delete that entry)")
        record = Record.model_validate(migrations.migrate_record(content))
    except ValidationError as error:
        first_error = error.errors()[0]
        field_path = ".".join(map(str, first_error["loc"]))
        raise create_error(f"has an invalid field {field_path}: {first_error['msg']}") from None
    except (AttributeError, KeyError, TypeError) as error:  # A migration received a value of the wrong type.
        raise create_error(f"has an invalid structure ({error!r})") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise create_error(f"is not JSON ({error})") from None
    if not {"steps", "seed"} <= record.train.keys():
        raise create_error("lacks train.steps or train.seed")
    return record


def read_tensors(directory: Path, file_name: str) -> tuple[dict[str, Tensor], str]:
    """Return the tensors and the metadata text of a safetensors file in a run's directory.

    Raises:
        UsageError: If the file is missing or damaged.
    """
    try:
        return atomic_io.load_tensors(directory / file_name)
    except atomic_io.CorruptFileError as error:
        raise create_damaged_run_error(directory, error) from None


def _load_weights(model: Model, record: Record, weights: Mapping[str, Tensor], overrides: Mapping[str, Any]) -> None:
    """Load `weights` into `model`, freeze its backbone if the run did, and set evaluation mode."""
    try:
        model.load_state_dict(migrate_weights(model, weights))
    except RuntimeError:
        cause = ", ".join(f"learner.{key}" for key in overrides) or f"the options in {RECORD_FILE}"
        if any(key.endswith(".revision") for key in weights):
            cause += ", or its pretrained model has changed"
        raise UsageError(f"The run's weights do not fit a learner built with {cause}. Train a new run.") from None
    if record.train.get("frozen"):
        models.freeze_backbone(model)
    model.eval()


def list_code_paths(code: CodePaths) -> list[Path]:
    """Return a `code` argument, which is one path or several, as a list."""
    return [Path(code)] if isinstance(code, str | PathLike) else [Path(path) for path in code]


def load(path: str | PathLike[str], code: CodePaths = (), options: Mapping[str, Any] | None = None) -> Run:
    """Load a stored run. Nothing is unpickled, and only the Python files that `code` names are executed.

    Args:
        path: The run's directory.
        code: The user's Python files that the run needs and that you trust. They may have moved since training.
        options: Overrides with the keys `learner.KEY`. An option that was a Python object must be passed again.

    Returns:
        The run, with its best weights, in evaluation mode.

    Raises:
        UsageError: If `path` holds no readable run, the run needs a file that `code` omits, or an option is invalid.
    """
    directory = Path(path)
    trusted_files = list_code_paths(code)
    record = read_record(directory)
    weights, log_text = read_tensors(directory, WEIGHTS_FILE)
    previous_mixtures = tuple(
        restore_mixture(previous.family, previous.family_options, previous.facts, trusted_files)
        for previous in record.earlier
    )
    run = restore_run(record, weights, trusted_files, options)
    return replace(run, log=json.loads(log_text), path=directory, earlier=previous_mixtures)


def restore_run(
    record: Record, weights: Mapping[str, Tensor], code: CodePaths, options: Mapping[str, Any] | None
) -> Run:
    """Rebuild a run from its record and weights, and log its warnings.

    Args:
        record: The run's record.
        weights: The state dict of its model.
        code: As for `load`.
        options: As for `load`.

    Returns:
        The run, with an empty log and no path.

    Raises:
        UsageError: As for `load`.
    """
    overrides = group_options(options, only="learner")["learner"]
    trusted_files = list_code_paths(code)
    _validate_object_options(record.learner_options, overrides)
    retained_options = {
        key: resolve_trusted_reference(value, trusted_files)
        for key, value in _drop_overridden_options(record.learner_options, overrides).items()
    }
    learner_name = resolve_trusted_reference(record.learner, trusted_files)
    mixture = restore_mixture(record.family, record.family_options, record.facts, trusted_files)
    with use_stored_version(weights):
        model = models.build_model(learner_name, mixture, retained_options | overrides)
    refuse_unused_overrides(model, mixture, overrides, record.learner_options)
    _load_weights(model, record, weights, overrides)
    run = Run(mixture, model, record, [], code_warnings=_list_code_warnings(record, mixture, model))
    for warning in run.warnings:
        logger.warning("%s", warning)
    return run


def _validate_object_options(stored_options: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
    """Check that `overrides` contain an equal object for each option that was a Python object in training.

    A record cannot store such an option, for example an `nn.Module`, and holds only its class name and, for a module, a
    hash of its architecture.
    """
    for key, stored_value in stored_options.items():
        if not (isinstance(stored_value, str) and stored_value.startswith(OBJECT_PREFIX)):
            continue
        supplied_object = overrides.get(key, overrides.get(key.rpartition(".")[2]))
        if _describe_object(supplied_object) != stored_value:
            class_name = stored_value.removeprefix(OBJECT_PREFIX).split()[0]
            raise UsageError(
                f"This run was trained with a {class_name} object as learner.{key}, which is not stored. Pass an "
                f"equal object: options={{'learner.{key}': ...}}"
            )
