"""The user's display labels for families and learners. They apply to finished results, so no cache key has them."""

from collections.abc import Mapping
from dataclasses import replace

from tasksuite.core import registry
from tasksuite.core.errors import UsageError, create_unknown_name_error
from tasksuite.runs import factory
from tasksuite.studies.cell_results import CellResult
from tasksuite.studies.definition import Study, find_duplicate
from tasksuite.studies.entries import StudyEntries
from tasksuite.studies.jobs import Job
from tasksuite.studies.naming import CellId
from tasksuite.studies.plan import Plan, Skipped


def resolve_labels(study: Study, entries: StudyEntries) -> dict[str, str]:
    """Return the label of every family and learner, by its name in the results. The default label is that name.

    Raises:
        UsageError: If a key of `study.labels` is no such name, or two families or two learners have the same label.
    """
    family_names = [family.name for family in entries.all_families]
    learner_names = [learner.name for learner in entries.learners]
    if study.choose:  # The variant that it selects is reported under the name of its base.
        base_names = [registry.get_display_name(factory.get_learner_name(entry.learner)) for entry in entries.learners]
        learner_names += [name for name in base_names if base_names.count(name) > 1]
    labels = {name: study.labels.get(name, name) for name in family_names + learner_names}
    for name in study.labels:
        if name not in labels:
            raise create_unknown_name_error("key", f"labels.{name}", (f"labels.{known}" for known in labels))
    for names in (family_names, learner_names):
        duplicate = find_duplicate([labels[name] for name in dict.fromkeys(names)])
        if duplicate:
            raise UsageError(f"labels would give two entries the label {duplicate!r}. Give each its own label.")
    return labels


def label_text(text: str, labels: Mapping[str, str]) -> str:
    """Replace the longest name at the start of `text`, such as `maml` in `maml (inner_lr=0.1)`, with its label."""
    names = [name for name in labels if text == name or text.startswith(f"{name} ")]
    if not names:
        return text
    name = max(names, key=len)
    return labels[name] + text.removeprefix(name)


def _label_cell_id(cell_id: CellId, labels: Mapping[str, str]) -> CellId:
    return cell_id._replace(
        family=labels.get(cell_id.family, cell_id.family),
        learner=labels.get(cell_id.learner, cell_id.learner),
        trained_on=cell_id.trained_on and labels.get(cell_id.trained_on, cell_id.trained_on),
    )


def _label_job(job: Job, labels: Mapping[str, str]) -> Job:
    evaluations = [
        evaluation._replace(cell_id=_label_cell_id(evaluation.cell_id, labels)) for evaluation in job.evaluations
    ]
    return replace(job, evaluations=evaluations)


def label_cells(cells: list[CellResult], labels: Mapping[str, str]) -> list[CellResult]:
    """Return copies of `cells` whose IDs, and those of their jobs' evaluations, have labels in place of names."""
    jobs = {id(job): job for cell in cells for job in cell.jobs}
    labelled_jobs = {key: _label_job(job, labels) for key, job in jobs.items()}
    return [
        replace(cell, id=_label_cell_id(cell.id, labels), jobs=[labelled_jobs[id(job)] for job in cell.jobs])
        for cell in cells
    ]


def label_plan(plan: Plan) -> Plan:
    """Return a copy of `plan` whose benchmarks and skipped pairs have labels in place of names."""
    benchmarks = [
        benchmark._replace(base_id=_label_cell_id(benchmark.base_id, plan.labels))
        for benchmark in plan.benchmarks.values()
    ]
    skipped_pairs = [
        Skipped(label_text(pair.family, plan.labels), label_text(pair.learner, plan.labels), pair.reason)
        for pair in plan.skipped
    ]
    benchmarks_by_label = {benchmark.name: benchmark for benchmark in benchmarks}
    return replace(plan, benchmarks=benchmarks_by_label, skipped=dict.fromkeys(skipped_pairs))
