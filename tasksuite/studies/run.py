"""The entry points of studies: `compare` and `run`."""

import logging
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from tasksuite.core import module_loader, registry
from tasksuite.core.errors import UsageError, require_extra
from tasksuite.core.terminal import escape_controls
from tasksuite.families.leak_reporting import collect_leak_warnings
from tasksuite.options import Sizes, group_options
from tasksuite.protocol import Family, Learner
from tasksuite.runs import factory
from tasksuite.runs.factory import AnyLearner
from tasksuite.runs.mixture import Mixture, build_mixture
from tasksuite.scoring.results import Results, format_option_value
from tasksuite.studies import directory, freezing, html_tables, report, study_file, tables
from tasksuite.studies.cell_results import CellResult, collect_results
from tasksuite.studies.csv_files import iter_summary_rows
from tasksuite.studies.definition import Study, parse_study
from tasksuite.studies.format_1 import Format1Index
from tasksuite.studies.jobs import Failure
from tasksuite.studies.plan import Skipped
from tasksuite.studies.planner import build_plan
from tasksuite.studies.schedule import run_jobs
from tasksuite.studies.selection import ModelSelection
from tasksuite.studies.store import StudyStore
from tasksuite.studies.stored_results import bind_stored_results
from tasksuite.studies.tables import Table
from tasksuite.training import distributed

logger = logging.getLogger(__name__)

FamilyArgument = Family | Mixture | str
SweepArgument = Mapping[str, Iterable[Any] | str]


@dataclass(frozen=True)
class Outcome:
    """The result of a study. Printing it, or displaying it in a notebook, shows the leaderboards, notes and failures.

    Attributes:
        path: The output directory.
        results: The rows of `results.csv`.
        leaderboards: The leaderboard tables, each with a `title`, `caption`, `header` and `rows`.
        notes: Caveats about the results.
        skipped: The pairs that cannot run, each with a `family`, `learner` and `reason`.
        failures: The errors of failed jobs, each with a `job`, `cause` and `trace`.
    """

    path: Path
    results: Results
    leaderboards: list[Table]
    notes: list[str]
    skipped: list[Skipped]
    failures: list[Failure]
    _cells: list[CellResult] = field(default_factory=list, compare=False)

    def to_frame(self) -> pd.DataFrame:
        """Return the rows of `summary.csv`: one for each cell and metric, aggregated over seeds.

        `results.to_frame()` has one row for each seed.
        """
        header, *rows = iter_summary_rows(self._cells)
        return pd.DataFrame(rows, columns=header)

    def _list_footer_lines(self) -> list[str]:
        return [
            *self.notes,
            *map(str, self.skipped),
            *(f"FAILED: {failure.job}. {failure.cause}" for failure in self.failures),
            f"The report is {self.path / 'report.html'}",
        ]

    def __repr__(self) -> str:
        footer = "\n".join(self._list_footer_lines())
        return escape_controls("\n\n".join([*map(tables.to_text, self.leaderboards), footer]))

    def _repr_html_(self) -> str:
        return html_tables.to_notebook_html(self.leaderboards, self._list_footer_lines())


def compare(
    families: FamilyArgument | Iterable[FamilyArgument],
    learners: str | Iterable[str | type[AnyLearner]],
    out: str | PathLike[str],
    *,
    ways: Sizes | None = None,
    shots: Sizes | None = None,
    unlabelled: Sizes | None = None,
    distractors: Sizes | None = None,
    seeds: int | Iterable[int] | None = None,
    steps: int | None = None,
    episodes: int | None = None,
    split: str | None = None,
    options: Mapping[str, Any] | None = None,
    sweep: SweepArgument | None = None,
    test_sweep: SweepArgument | None = None,
    choose: bool | Iterable[str] = False,
    transfer: bool = False,
    test_on: FamilyArgument | Iterable[FamilyArgument] = (),
    freeze: bool = False,
    labels: Mapping[str, str] | None = None,
    workers: int | None = None,
    ray: str | None = None,
    progress: bool = True,
) -> Outcome:
    """Train each learner on each family, test all of them on the same episodes, and write a report.

    The arguments are keys of a study file. For its other keys, such as `variants`, use `run`.

    Args:
        families: Families or mixtures: names, paths or objects, or one string of names separated by commas.
        learners: Learner names or classes, or one string of names separated by commas.
        out: The output directory. Runs and scores that it already holds are reused.
        ways: The numbers of ways to test. By default, each family's own.
        shots: The numbers of shots to test. By default, each family's own.
        unlabelled: The numbers of unlabelled items per class to test.
        distractors: The numbers of distractor classes to test.
        seeds: The number of training runs per configuration, or a list of their seeds. By default, 1.
        steps: Training steps per run. By default, those of each recipe.
        episodes: Test episodes per cell. By default, 1000.
        split: The split to test on. By default, `test`.
        options: `family.KEY`, `learner.KEY` and `train.KEY` options. Each goes to the pairs that use it.
        sweep: Option keys with their values. Every combination is trained separately.
        test_sweep: Option keys with their values. The same runs are tested under each value.
        choose: Whether to select among swept values on the validation split, or the keys to select among.
        transfer: Whether each run is also tested on the other `families`.
        test_on: Additional families that are used for testing only.
        freeze: Whether to export the test episodes of each cell to a NumPy file.
        labels: The text that tables and figures display for a family or a learner, by its name.
        workers: As for `run`.
        ray: As for `run`.
        progress: Whether to show progress on standard error.

    Returns:
        The results. A job that fails raises nothing, and is listed in `Outcome.failures`.

    Raises:
        UsageError: If an argument is invalid or nothing can run. This is raised before any job starts.
    """
    group_options(options)  # Raises for a key that has no valid group.
    variants: dict[str, dict[str, Any]] = {}
    table = {
        "families": _convert_to_names(families, variants),
        "learners": _convert_to_names(learners, variants),
        "test_on": _convert_to_names(test_on, variants),
        "variants": variants,
        "ways": ways,
        "shots": shots,
        "seeds": seeds,
        "steps": steps,
        "episodes": episodes,
        "split": split,
        "unlabelled": unlabelled,
        "distractors": distractors,
        "sweep": sweep,
        "test_sweep": test_sweep,
        "choose": choose,
        "transfer": transfer,
        "freeze": freeze,
        "labels": labels,
    }
    study = {key: value for key, value in table.items() if value is not None} | dict(options or {})
    return run(study, out, workers=workers, ray=ray, progress=progress)


def _convert_to_names(argument: Any, variants: dict[str, dict[str, Any]]) -> list[str]:
    """Convert a `families` or `learners` argument to names, adding each Python object to `variants`."""
    if isinstance(argument, str):
        items = argument.split(",")
    elif isinstance(argument, Iterable) and not hasattr(argument, "shape"):  # An array or data frame is one family.
        items = list(argument)
    else:
        items = [argument]
    return [str(item).strip() if isinstance(item, str | PathLike) else _add_variant(item, variants) for item in items]


def _add_variant(item: Any, variants: dict[str, dict[str, Any]]) -> str:
    """Add a variant for a learner class, a family or in-memory data, and return its name."""
    if isinstance(item, Learner):
        raise UsageError(f"A study builds its own learners, so give it the class {type(item).__name__}.")
    base: type[AnyLearner] | Mixture
    if isinstance(item, type) and issubclass(item, Learner):
        base = item
        name = registry.get_display_name(factory.get_learner_name(item)).rpartition(":")[2]
    else:
        base = build_mixture(item)
        name = _format_mixture_name(base)
    while name in variants and variants[name]["base"] != base:  # All in-memory data sets have the same name.
        name += "'"
    variants[name] = {"base": base}
    return name


def _format_mixture_name(mixture: Mixture) -> str:
    name = "+".join(label.rpartition(":")[2] for label in mixture.families)
    options = [f"{key}={format_option_value(value)}" for key, value in mixture.get_non_default_options().items()]
    return f"{name} ({', '.join(options)})" if options else name


def run(
    study: str | PathLike[str] | Mapping[str, Any],
    out: str | PathLike[str] | None = None,
    *,
    workers: int | None = None,
    ray: str | None = None,
    progress: bool = True,
) -> Outcome:
    """Run a study and write its report. Runs and scores that the output directory already holds are reused.

    Args:
        study: The path of a study file, or a mapping with the same keys.
        out: The output directory, which a mapping requires. For a file `NAME.toml` the default is `runs/NAME`, and
            for the `study.toml` of an output directory it is that directory.
        workers: The number of local worker processes. By default, one per core if anything is trained on the CPU,
            and otherwise 1. A study that contains Python objects always uses 1.
        ray: The address of a Ray cluster, or `auto`, to run the jobs there.
        progress: Whether to show progress on standard error.

    Returns:
        The results. A job that fails raises nothing, and is listed in `Outcome.failures`.

    Raises:
        UsageError: If the study or an argument is invalid, or a file that would be replaced is the user's.
    """
    if workers is not None and workers < 1:
        raise UsageError(f"workers must be at least 1; got {workers}.")
    if ray is not None:
        if not ray.strip():
            raise UsageError(f"--ray takes a cluster's address, or `auto`; got {ray!r}.")
        if workers is not None:
            raise UsageError("--workers cannot be used with --ray, where the cluster sets the number of workers.")
        require_extra("ray", "ray", "--ray")
    if distributed.get_world_size() > 1:
        raise UsageError("torchrun is for one run. To distribute a study's jobs over machines, use --ray.")
    if isinstance(study, Mapping):
        if out is None:
            raise UsageError("A study given as a mapping needs `out`, the output directory.")
        return run_study(parse_study(study), Path(out), None, workers, progress, ray)
    path = Path(study)
    output_directory = _get_default_directory(path) if out is None else Path(out)
    return run_study(study_file.read_study(path), output_directory, path, workers, progress, ray)


def _get_default_directory(study_path: Path) -> Path:
    if study_path.name == directory.DEFINITION and study_path.with_name(directory.MARKER).is_file():
        return study_path.parent
    return Path("runs", study_path.stem)


def run_study(
    study: Study,
    output_directory: Path,
    study_path: Path | None,
    worker_count: int | None,
    progress: bool,
    ray_address: str | None = None,
) -> Outcome:
    """Plan, execute and report a parsed study. `study_path` is its file, if any; see `run` for the other arguments."""
    definition_path = output_directory / directory.DEFINITION
    is_reopened = study_path is not None and study_path.resolve() == definition_path.resolve()
    directory.validate_directory(output_directory)
    store = StudyStore(output_directory)
    format_1_index = Format1Index(store, is_reopened)
    with collect_leak_warnings(format_1_index.has_results) as leak_warnings:
        plan = build_plan(format_1_index.pin_defaults(study), allows_unused_options=format_1_index.has_results)
    for warning in leak_warnings:
        plan.add_note(warning)
    if study.freeze:
        freezing.validate_freezing(plan)
    new_definition = None if is_reopened else study_file.to_toml(study)
    directory.validate_directory(output_directory, new_definition)
    bind_stored_results(plan, store, format_1_index, is_reopened)
    selection = ModelSelection(plan)
    if progress:
        for skipped_pair in plan.summarize_skipped():
            logger.info("%s", skipped_pair)
    if study.has_python_objects:
        worker_count = 1

    with module_loader.disable_reloading(), directory.lock_directory(output_directory, new_definition):
        failures = run_jobs(selection.list_validation_jobs(), store, worker_count, progress, ray_address)
        test_jobs, candidate_results = selection.select_candidates(store)
        failures += run_jobs(test_jobs, store, worker_count, progress, ray_address)
        frozen_paths = freezing.write_frozen_episodes(test_jobs, plan, output_directory) if study.freeze else []
        results, cells = collect_results(test_jobs, store)
        report_data = report.ReportData(plan, results, cells, candidate_results, failures, store)
        command = f"tasksuite run {directory.DEFINITION} --out {shlex.quote(output_directory.resolve().name)}"
        contents = report.render_files(report_data, command, study_file.to_toml(plan.study))
        if failures:
            contents[directory.FAILURES] = _format_failures(failures).encode()
        directory.write_files(output_directory, contents)
        directory.remove_stale_files(output_directory, {*contents, *frozen_paths})
    labelled_data = report.apply_labels(report_data)
    return Outcome(
        path=output_directory,
        results=results,
        leaderboards=report.build_leaderboards(labelled_data),
        notes=report.list_notes(labelled_data),
        skipped=plan.summarize_skipped(),
        failures=failures,
        _cells=[replace(cell, jobs=[]) for cell in cells],  # Jobs would keep the families' data in memory.
    )


def _format_failures(failures: list[Failure]) -> str:
    return "\n".join(f"{failure.job}\n{failure.trace or failure.cause}" for failure in failures)
