"""Initializes a learner's backbone from another run, as `train.start` requests."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tasksuite.core import registry
from tasksuite.core.errors import UsageError
from tasksuite.options import replace_options
from tasksuite.runs import factory, models, records
from tasksuite.runs.config import ExperimentConfig
from tasksuite.runs.leakage import validate_no_leakage
from tasksuite.runs.mixture import Mixture
from tasksuite.runs.models import Model
from tasksuite.runs.records import RECORD_FILE, WEIGHTS_FILE, Record, Run
from tasksuite.training.recipe import Recipe


@dataclass(frozen=True)
class WarmStart:
    """The run that provides the initial backbone.

    Attributes:
        run: The run in `train.start`. If that was deleted after training began, it is the run being resumed.
        is_resumed_run: Whether `run` is the run being resumed.
    """

    run: Run
    is_resumed_run: bool

    @property
    def source_history(self) -> tuple[Mixture, ...]:
        """The families on which the backbone was trained before, oldest first."""
        return self.run.earlier if self.is_resumed_run else (*self.run.earlier, self.run.mixture)

    @property
    def record_history(self) -> list[Record]:
        """The records of the runs that trained the backbone before, oldest first."""
        record = self.run.record
        if self.is_resumed_run:
            return record.earlier
        return [*record.earlier, record.model_copy(update={"earlier": []})]

    def get_backbone_options(self, options_class: type) -> dict[str, Any]:
        """Return the run's learner options that determine its backbone, among the fields of `options_class`."""
        options = models.get_learner_options(self.run.learner, self.run.mixture)
        field_names = {field.name for field in fields(options_class)}
        return {key: options[key] for key in ("backbone", "finetune") if key in options and key in field_names}

    def load_backbone(self, model: Model, mixture: Mixture, is_frozen: bool) -> None:
        """Copy the run's backbone weights into `model`.

        Args:
            model: The model to initialize.
            mixture: The families on which `model` will be trained.
            is_frozen: Whether to freeze the backbone.

        Raises:
            UsageError: If the backbone was trained on validation or test classes of `mixture`, has different shapes,
                or lacks the batch norm statistics that freezing needs.
        """
        run = self.run
        for family in mixture.members:
            for split in ("val", "test"):
                validate_no_leakage((run.mixture, *run.earlier), family, split)
        backbone = models.get_backbone(model, "this learner")
        trained_backbone = models.get_backbone(run.learner, str(run.path))
        if _list_parameter_shapes(backbone) != _list_parameter_shapes(trained_backbone):
            raise UsageError(
                f"The backbone of {run.path} (train.start) has parameters of other shapes than this learner's "
                "backbone. Use the same learner.backbone, and a family with the same input shape."
            )
        weights = trained_backbone.state_dict()
        # Per-task batch norm has no running statistics, so only one of the backbones may have them.
        if is_frozen and not backbone.state_dict().keys() <= weights.keys():
            raise UsageError(
                f"The backbone of {run.path} has no running statistics for its batch norm, so it cannot be frozen. "
                "Remove train.frozen."
            )
        backbone.load_state_dict(weights, strict=False)
        if is_frozen:
            models.freeze_backbone(model)


def _list_parameter_shapes(module: nn.Module) -> list[tuple[str, torch.Size]]:
    return [(name, parameter.shape) for name, parameter in module.named_parameters()]


def _list_trusted_files(config: ExperimentConfig) -> list[Path]:
    """List `config.code` and the Python files that the command already names as a family, a learner or an option."""
    family_names = map(factory.get_family_name, config.mixture.members)
    references = [config.learner.name, *family_names, *config.learner_options.values()]
    return [*config.code, *filter(None, map(registry.get_reference_file, references))]


def load_warm_start(config: ExperimentConfig, output_directory: Path | None) -> WarmStart | None:
    """Load the run that `train.start` names, or return None if that option is not set.

    Args:
        config: The experiment.
        output_directory: The new run's directory. If `train.start` no longer exists, a run here is loaded instead.

    Raises:
        UsageError: If the run cannot be loaded.
    """
    start = replace_options(Recipe(), {"start": config.train_options.get("start")}, "train").start
    if not start:
        return None
    directory = Path(start)
    is_resumed_run = False
    if output_directory and (output_directory / WEIGHTS_FILE).exists() and not (directory / RECORD_FILE).exists():
        directory = output_directory
        is_resumed_run = True
    backbone = config.learner_options.get("backbone")
    options = {"learner.backbone": backbone} if isinstance(backbone, nn.Module) else {}
    return WarmStart(records.load(directory, _list_trusted_files(config), options), is_resumed_run)
