"""A complete training run: steps, validation, selection of the best weights, and checkpoints."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from time import monotonic
from typing import Any, cast

import torch
from torch import Tensor

from tasksuite.core import registry
from tasksuite.core.errors import DivergedError, UsageError
from tasksuite.core.progress import ProgressBar, open_progress_bar
from tasksuite.core.versions import get_library_version
from tasksuite.families.user_data.capabilities import HasMetadata
from tasksuite.options import Sizes, group_options, parse_sizes
from tasksuite.protocol import get_capability
from tasksuite.runs import provenance
from tasksuite.runs.factory import LearnerArgument
from tasksuite.runs.mixture import build_mixture
from tasksuite.runs.records import CodePaths, Record, Run, serialize_learner_options, serialize_options
from tasksuite.sampling.pool_family import PoolBacked
from tasksuite.scoring.results import format_class_sizes
from tasksuite.training import checkpoints, distributed, extension
from tasksuite.training.callbacks import Callback, CallbackDispatcher, TrainingContext, validate_callbacks
from tasksuite.training.checkpoints import TrainingState
from tasksuite.training.early_stopping import EarlyStopping
from tasksuite.training.optimizer import Loss
from tasksuite.training.planning import get_train_options
from tasksuite.training.recipe import Recipe
from tasksuite.training.step_keys import generate_step_keys
from tasksuite.training.strategies import Strategy
from tasksuite.training.tensorboard_logger import TensorBoardLogger
from tasksuite.training.trainer import Trainer
from tasksuite.training.validation import Validator

logger = logging.getLogger(__name__)

CHECKPOINT_INTERVAL_SECONDS = 30.0  # A checkpoint is also written after each validation.
_MIN_VALIDATION_INTERVAL = 200


def train(
    family: Any,
    learner: LearnerArgument,
    out: str | PathLike[str] | None = None,
    *,
    steps: int | None = None,
    seed: int | None = None,
    ways: Sizes | None = None,
    shots: Sizes | None = None,
    options: Mapping[str, Any] | None = None,
    code: CodePaths = (),
    callbacks: Iterable[Callback] = (),
    extend: str | PathLike[str] | None = None,
    progress: bool = True,
) -> Run:
    """Meta-train a learner on a family, with the default recipe for that pair.

    Args:
        family: Anything that `tasksuite.family` accepts, or several names joined by `+`.
        learner: A registered name, a `file.py:Name` or a class.
        out: The directory in which to store the run. Repeating the same call resumes it. None stores nothing.
        steps: The number of training steps. It overrides `train.steps` in `options`.
        seed: The random seed. It overrides `train.seed` in `options`.
        ways: The ways of training episodes. With several, steps cycle through them, and the first is the run's default.
            It overrides `family.ways` and `train.ways` in `options`.
        shots: The shots of training episodes, treated as `ways` is. It overrides `family.shots` and `train.shots`
            in `options`.
        options: `family.KEY`, `learner.KEY` and `train.KEY` options, which override the recipe.
        code: The Python files that the run in `train.start` is allowed to execute.
        callbacks: `Callback` objects, which receive the run's events in order and may stop it. They are not part of
            the run's identity.
        extend: The directory of a finished run with the same options, to continue up to a total of `steps`. It is
            only read. The remaining steps follow the schedule of a run of `steps` steps.
        progress: Whether to report progress on standard error.

    Returns:
        The run, whose learner has the weights that scored best on validation.

    Raises:
        UsageError: If an argument is invalid or has no effect, or `out` holds a different run or other files.
        DivergedError: If the loss or a validation metric is not finite.
    """
    callbacks = validate_callbacks(callbacks)
    if not isinstance(extend, str | PathLike | None):
        raise UsageError(f"extend must be the directory of a finished run; got {extend!r}.")
    options = dict(options or {})
    for key, value in (("steps", steps), ("seed", seed)):
        if value is not None:
            options[f"train.{key}"] = value
    for key, sizes in (("ways", ways), ("shots", shots)):
        if sizes is not None:
            options[f"family.{key}"] = parse_sizes(sizes)[0]
            options[f"train.{key}"] = parse_sizes(sizes)
    if ways is not None:
        _validate_family_ways(family, group_options(options)["family"])
    directory = None if out is None else Path(out)
    trainer = Trainer(family, learner, options, code, directory)
    source = None if extend is None else Path(extend)
    return run_training(trainer, directory, progress, callbacks=callbacks, source=source)


def _validate_family_ways(family: Any, family_options: Mapping[str, Any]) -> None:
    """Raise the family's own error if it takes no `ways`, rather than one about the unknown option `family.ways`."""
    mixture = build_mixture(family, **{key: value for key, value in family_options.items() if key != "ways"})
    if not mixture.is_mixed:
        mixture.members[0].with_size(ways=family_options["ways"])


def _create_option_callbacks(recipe: Recipe, directory: Path | None) -> list[Callback]:
    """Create the callbacks that `train.early_stopping` and `train.tensorboard` request."""
    callbacks: list[Callback] = []
    if recipe.early_stopping:
        callbacks.append(EarlyStopping(recipe.early_stopping, recipe.min_delta))
    if recipe.tensorboard:
        if directory is None:
            raise UsageError(
                "train.tensorboard writes to the run's directory, and out is None. Pass out, or "
                "callbacks=[ts.TensorBoardLogger(log_directory)]."
            )
        callbacks.append(TensorBoardLogger())
    return callbacks


def run_training(
    trainer: Trainer,
    directory: Path | None,
    progress: bool,
    check_provenance: bool = True,
    *,
    callbacks: Sequence[Callback] = (),
    source: Path | None = None,
) -> Run:
    """Train to the last step, resuming from any checkpoint in `directory`.

    Args:
        trainer: A trainer that has taken no step.
        directory: The run's directory, or `None` to store nothing.
        progress: Whether to report progress on standard error.
        check_provenance: Whether to compare the library's version, the user's code and the inputs with a stored run's.
            A study does not, as the names of its runs' directories are hashes of them.
        callbacks: The user's callbacks. They are called after those that the `train` options request.
        source: The directory of the finished run to extend, if any.

    Returns:
        The run, whose learner has the weights that scored best on validation.

    Raises:
        UsageError: If `directory` holds another run or other files.
        DivergedError: If the loss is not finite.
    """
    validator = Validator(trainer)
    record = create_record(trainer)
    is_first_rank = distributed.get_rank() == 0  # Only that process writes files and reports progress.
    output_directory = directory if is_first_rank else None
    callbacks = [*_create_option_callbacks(trainer.recipe, directory), *callbacks]
    if source is not None:
        extensions = extension.list_extensions(source, directory, record) if is_first_rank else []
        record.extensions = distributed.broadcast_value(extensions)
    lock: AbstractContextManager[None] = nullcontext()
    if output_directory:
        lock = checkpoints.lock_run_directory(output_directory, record, check_provenance)
    cuda_indices = [trainer.device.index] if trainer.device.type == "cuda" else []
    with lock, torch.random.fork_rng(cuda_indices), ExitStack() as exit_stack:
        state = checkpoints.restore_checkpoint(output_directory, trainer)
        if state is None:
            trainer.choose_mode()
            if source is None:
                state = TrainingState(record, _copy_weights(trainer))
            else:
                state = extension.start_extension(source if is_first_rank else None, trainer, record)
        if output_directory and checkpoints.is_run_complete(output_directory):
            output_directory = None
        if output_directory:
            checkpoints.validate_log(output_directory, state)
        dispatcher = CallbackDispatcher(
            () if state.record.finished else callbacks, TrainingContext(trainer, state, directory)
        )
        title = f"{registry.get_display_name(record.learner)} on {registry.get_display_name(record.family)}"
        with open_progress_bar(title, trainer.recipe.steps, trainer.steps, progress and is_first_rank) as progress_bar:
            if trainer.steps:
                progress_bar.print_line(
                    f"{directory or source} already has {trainer.steps} of {trainer.recipe.steps} steps."
                )
            _update_provenance(state.record, record, progress_bar)
            _print_summary(trainer, state.record, progress_bar)
            try:
                _TrainingLoop(trainer, validator, state, output_directory, progress_bar, dispatcher).run_steps(
                    exit_stack
                )
            except DivergedError as error:
                location = f" {directory} keeps the checkpoint of step {state.record.step}." if directory else ""
                raise DivergedError(
                    f"{error}{location} Try a lower train.lr or inner learning rate, in a new directory."
                ) from None
            if state.record.stop_reason is not None:
                progress_bar.print_line(f"Stopped at step {trainer.steps}: {state.record.stop_reason}.")
        trainer.learner.load_state_dict(state.best_weights)
        run = Run(trainer.mixture, trainer.learner.eval(), state.record, state.log, directory, trainer.source_history)
        dispatcher.dispatch_end(run)
    if is_first_rank and check_provenance:
        for warning in run.warnings:
            logger.warning("%s", warning)
    return run


def create_record(trainer: Trainer) -> Record:
    """Create the record of the run that `trainer` is about to begin: its options, data, code and versions."""
    mixture = trainer.mixture
    strategies = trainer.strategies
    datasets = list(filter(None, (get_capability(family, HasMetadata) for family in mixture.members)))
    data_checksums = []
    for dataset in cast(list[PoolBacked], datasets):
        data_checksums += [dataset.pool(split).checksum for split in dataset.splits if split != "test"]
    caveats = [family.get_split_info("train").caveat for family in mixture.members]
    caveats += [caveat for record in trainer.record_history for caveat in record.caveats]
    options = {
        "family": serialize_options(mixture.get_options()),
        "learner": serialize_learner_options(trainer.learner, mixture),
        "train": serialize_options(get_train_options(mixture, [strategy.recipe for strategy in strategies])),
    }
    signatures = provenance.sign_components(mixture, trainer.learner)
    factories = {"optimiser": trainer.recipe.optimiser, "schedule": trainer.recipe.schedule}
    signatures |= provenance.sign_options("train", factories)
    return Record(
        family=mixture.name,
        family_version=mixture.version,
        family_options=options["family"],
        facts={dataset.name: dataset.metadata for dataset in datasets},
        data=data_checksums,
        learner=registry.make_absolute(trainer.config.learner.name),
        learner_options=options["learner"],
        train=options["train"],
        left_out=mixture.merge_member_options([strategy.excluded_classes for strategy in strategies]),
        caveats=list(dict.fromkeys(filter(None, caveats))),
        earlier=trainer.record_history,
        code=signatures,
        inputs=provenance.hash_training_inputs(mixture, signatures, options),
        versions={
            "tasksuite": get_library_version(),
            **{name: version(name) for name in ("torch", "numpy", "gymnasium")},
        },
    )


def _update_provenance(stored_record: Record, record: Record, progress_bar: ProgressBar) -> None:
    """Record the code and inputs with which an unfinished run continues, and report those that have changed."""
    if stored_record.finished:
        return
    changed_inputs = checkpoints.list_changed_inputs(stored_record, record)
    if changed_inputs:
        progress_bar.print_line(
            f"These inputs have changed since the run began: {', '.join(changed_inputs)}. It continues from its "
            "checkpoint, with the current data."
        )
    if stored_record.version != record.version:
        stored_record.versions["tasksuite (resumed)"] = record.version
    stored_record.facts = record.facts
    stored_record.data = record.data
    stored_record.code = record.code
    stored_record.inputs = stored_record.inputs | record.inputs


def _copy_weights(trainer: Trainer) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in trainer.learner.state_dict().items()}


def _describe_batch(strategy: Strategy) -> str:
    """Return a phrase such as `32 tasks (ways 5, shots 1,5)`."""
    size_phrases = []
    for axis, name in enumerate(("ways", "shots")):
        sizes = sorted({cell.size[axis] or 0 for cell in strategy.cells})
        if any(sizes):
            size_phrases.append(f"{name} {','.join(map(str, sizes))}")
    tasks_phrase = f"{strategy.recipe.tasks} tasks"
    return f"{tasks_phrase} ({', '.join(size_phrases)})" if size_phrases else tasks_phrase


def _print_summary(trainer: Trainer, record: Record, progress_bar: ProgressBar) -> None:
    """Print the size of the run, and any warnings about its data."""
    batches = " and ".join(map(_describe_batch, trainer.strategies))
    world_size = distributed.get_world_size()
    processes = f", in {world_size} processes" if world_size > 1 else ""
    progress_bar.print_line(f"{trainer.recipe.steps} steps of {batches} on {trainer.device}{processes}.")
    if record.left_out:
        progress_bar.print_line(f"Classes too small for an episode are left out, {format_class_sizes(record.left_out)}")
    warnings = [warning for family in trainer.mixture.members for warning in family.get_split_info("train").warnings]
    for line in (*record.caveats, *warnings):
        progress_bar.print_line(line)
    if trainer.mode == "compiled" and not record.finished:
        progress_bar.print_line("Compiling the meta-gradient, which can take a minute.")


class _TrainingLoop:
    """Takes a trainer's remaining steps, validating and writing checkpoints at their intervals."""

    def __init__(
        self,
        trainer: Trainer,
        validator: Validator,
        state: TrainingState,
        output_directory: Path | None,
        progress_bar: ProgressBar,
        dispatcher: CallbackDispatcher,
    ) -> None:
        self._trainer = trainer
        self._validator = validator
        self._state = state
        self._output_directory = output_directory
        self._progress_bar = progress_bar
        self._dispatcher = dispatcher
        self._start_time = monotonic() - state.record.seconds

    def run_steps(self, exit_stack: ExitStack) -> None:
        """Train until the run is finished. `exit_stack` closes the callbacks."""
        trainer = self._trainer
        recipe = trainer.recipe
        validation_interval = recipe.validate_every or max(_MIN_VALIDATION_INTERVAL, math.ceil(recipe.steps / 10))
        dropout_seed = int(generate_step_keys("dropout", recipe.seed, 0, 1))
        is_cuda = trainer.device.type == "cuda"
        generator = torch.cuda.default_generators[trainer.device.index] if is_cuda else torch.default_generator
        pending_losses: list[Loss] = []
        self._save_checkpoint()
        record = self._state.record
        stop_reason = self._dispatcher.dispatch_start(exit_stack)
        checkpoint_time = monotonic()
        while not record.finished:
            generator.manual_seed(dropout_seed + trainer.steps)  # A resumed run then draws the same dropout masks.
            pending_losses.append(trainer.step())
            self._progress_bar.advance(1)
            if self._dispatcher.has_step_handlers:
                stop_reason = self._dispatcher.dispatch_step(pending_losses[-1])
            is_last_step = trainer.steps == recipe.steps or stop_reason is not None
            is_validation_step = is_last_step or trainer.steps % validation_interval == 0
            if not is_validation_step and monotonic() - checkpoint_time <= CHECKPOINT_INTERVAL_SECONDS:
                continue
            self._accumulate_losses(pending_losses)
            pending_losses.clear()
            if is_validation_step:
                stop_reason = self._dispatcher.dispatch_validation(self._run_validation())
            if trainer.steps < recipe.steps:  # One checkpoint stores both a validation and the decision to stop.
                record.stop_reason = stop_reason
            record.seconds = round(monotonic() - self._start_time, 1)
            self._save_checkpoint()
            checkpoint_time = monotonic()

    def _accumulate_losses(self, losses: list[Loss]) -> None:
        """Add the latest steps' `losses` to the running sum, and raise a DivergedError if one is not finite.

        Losses on a GPU are first read here, before each checkpoint, so that no diverged weights are saved.
        """
        first_step = self._trainer.steps - len(losses) + 1
        for step, loss in enumerate(map(float, losses), first_step):
            if not math.isfinite(loss):
                raise DivergedError(f"The loss or its gradient is not finite at step {step}.")
            self._state.loss_sum += loss
            self._state.loss_count += 1

    def _run_validation(self) -> dict[str, float]:
        """Validate the current weights, retain them if they are the best so far, and log and return the metrics."""
        trainer = self._trainer
        state = self._state
        means, selection_score = self._validator.score_weights()
        selection_score = distributed.broadcast_value(selection_score)  # Ranks may round differently.
        state.scores.append(selection_score)
        trainer.optimizer.schedule.report_score(selection_score)
        if state.best_score is None or selection_score >= state.best_score:
            state.best_score = selection_score
            self._retain_weights()
        entry = {"loss": state.loss_sum / state.loss_count} | {f"val_{name}": mean for name, mean in means.items()}
        state.log.append({"step": trainer.steps, **entry})
        state.loss_sum = 0.0
        state.loss_count = 0
        values = "  ".join(f"{name} {value:.4g}" for name, value in entry.items())
        elapsed_seconds = monotonic() - self._start_time
        self._progress_bar.print_line(f"step {trainer.steps}/{trainer.recipe.steps}  {values}  {elapsed_seconds:.0f} s")
        return entry

    def _retain_weights(self) -> None:
        """Store a copy of the current weights, and the current step, as the best so far."""
        self._state.best_weights = _copy_weights(self._trainer)
        self._state.record.best_step = self._trainer.steps

    def _save_checkpoint(self) -> None:
        state = self._state
        state.record.step = self._trainer.steps
        state.record.mode = self._trainer.mode
        if state.best_score is None:  # Before the first validation, the latest weights count as the best.
            self._retain_weights()
        if self._output_directory:
            checkpoints.save_checkpoint(self._output_directory, self._trainer, state)
