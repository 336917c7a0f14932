"""Exports the test episodes of a study that sets `freeze`."""

from pathlib import Path

from tasksuite.core.errors import UsageError
from tasksuite.evaluation import frozen_episodes
from tasksuite.runs.cache_keys import hash_values
from tasksuite.studies import directory
from tasksuite.studies.jobs import Evaluation, Job
from tasksuite.studies.naming import make_slug
from tasksuite.studies.plan import Plan
from tasksuite.wrappers.chain import get_family_options


def validate_freezing(plan: Plan) -> None:
    """Record in `plan.skipped` each benchmark whose episodes cannot be exported.

    Raises:
        UsageError: If no benchmark can be exported.
    """
    reasons = {
        name: frozen_episodes.get_unsupported_reason(benchmark.default_cell, plan.study.split, 1)
        for name, benchmark in plan.benchmarks.items()
    }
    if all(reasons.values()):
        name, reason = next(iter(reasons.items()))
        raise UsageError(f"{name} cannot be frozen: {reason}. Remove `freeze`.")
    for name, reason in reasons.items():
        if reason:
            _record_skipped_benchmark(plan, name, reason)


def write_frozen_episodes(jobs: list[Job], plan: Plan, output_directory: Path) -> list[str]:
    """Export the test episodes of `jobs`, with one file for each distinct family configuration and size.

    A file has as many episodes as the largest evaluation of that configuration uses.

    Returns:
        The paths of the files, relative to `output_directory`.
    """
    evaluations = [evaluation for job in jobs for evaluation in job.evaluations]
    largest_evaluations = {}
    for evaluation in sorted(evaluations, key=lambda evaluation: evaluation.episode_count):
        options_hash = hash_values(get_family_options(evaluation.cell))
        largest_evaluations[evaluation.cell_id.benchmark_name, evaluation.cell.size, options_hash] = evaluation
    paths = []
    for (benchmark_name, _, options_hash), evaluation in largest_evaluations.items():
        reason = frozen_episodes.get_unsupported_reason(evaluation.cell, evaluation.split, evaluation.episode_count)
        if reason:
            _record_skipped_benchmark(plan, benchmark_name, reason)
            continue
        path = _get_relative_path(evaluation, options_hash)
        content = frozen_episodes.serialize_episodes(evaluation.cell, evaluation.split, evaluation.episode_count)
        directory.write_files(output_directory, {path: content})
        paths.append(path)
    return paths


def _record_skipped_benchmark(plan: Plan, benchmark_name: str, reason: str) -> None:
    plan.skip_pair(benchmark_name, "freezing", f"It cannot be frozen: {reason}.")


def _get_relative_path(evaluation: Evaluation, options_hash: str) -> str:
    """Return a path such as `frozen/glyphs-5way-1shot-test-0a1b2c.npz`."""
    cell_id = evaluation.cell_id
    condition = [f"{key} {value}" for key, value in cell_id.condition if key.startswith("family.")]
    slug = make_slug(" ".join([cell_id.benchmark_name, *condition]))
    sizes = [f"{count}{noun}" for count, noun in ((cell_id.ways, "way"), (cell_id.shots, "shot")) if count is not None]
    stem = "-".join([slug, *sizes, evaluation.split, options_hash[:6]])
    return f"frozen/{stem}.npz"
