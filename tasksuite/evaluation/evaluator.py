"""Evaluation over a grid of ways and shots."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from tasksuite.core.errors import DivergedError, UsageError
from tasksuite.core.option_usage import Usage
from tasksuite.core.progress import open_progress_bar
from tasksuite.evaluation.sample_metrics import compute_sample_scores
from tasksuite.options import Sizes, group_options
from tasksuite.protocol import Family, Spec, get_capability
from tasksuite.protocol.metrics import get_metrics, validate_ceiling_range
from tasksuite.runs import factory
from tasksuite.runs.candidates import Candidate, ModelSource, get_device_option, resolve_candidates
from tasksuite.runs.cells import build_cells, validate_episode_count
from tasksuite.runs.episode_validation import validate_episodes
from tasksuite.runs.fingerprints import compute_fingerprint
from tasksuite.runs.records import CodePaths, serialize_options
from tasksuite.runs.state_guard import guard_learner_state
from tasksuite.scoring import breakdown
from tasksuite.scoring.cell_scores import score_cell
from tasksuite.scoring.results import Results, Row, format_class_sizes, format_option_value, get_estimate_fields
from tasksuite.scoring.scorer import Scorer
from tasksuite.scoring.statistics import compute_estimate
from tasksuite.wrappers.chain import get_family_options, list_overridden_options
from tasksuite.wrappers.generation import GenerationWrapper


def evaluate(
    subject: ModelSource,
    family: Any = None,
    *,
    split: str = "test",
    ways: Sizes | None = None,
    shots: Sizes | None = None,
    episodes: int = 1000,
    all_metrics: bool = False,
    options: Mapping[str, Any] | None = None,
    code: CodePaths = (),
    progress: bool = True,
) -> Results:
    """Score a run, or a learner that needs no training, at every combination of `ways` and `shots`.

    Every learner is scored on the same episodes, so the results of two learners are paired.

    Args:
        subject: A `Run`, a run's directory, or a learner's name, class or instance.
        family: The family or mixture to evaluate on. The default is that of the run.
        split: The split to sample episodes from.
        ways: One or more numbers of ways, such as `5`, `[5, 20]` or `"2:10"`. The default is the family's.
        shots: One or more numbers of shots, in the same forms.
        episodes: The number of episodes per combination. A split with fewer distinct episodes uses all of them.
        all_metrics: Whether to add the metrics that a study reports, such as calibration and the normalized score.
        options: Options with the keys `family.KEY`, `learner.KEY` and `train.device`.
        code: The Python files that a stored run is allowed to execute, as for `load`.
        progress: Whether to show a progress bar on standard error.

    Returns:
        One row per family, combination and metric.

    Raises:
        UsageError: If an argument is invalid, the learner does not fit the family, the split overlaps the run's
            training data, or a user's learner carries information from one episode to another.
        DivergedError: If a score is not finite.
    """
    validate_episode_count(episodes)
    groups = group_options(options)
    device = factory.resolve_device(get_device_option(groups))
    candidates = resolve_candidates(subject, family, split, groups, code, judges_samples=all_metrics)
    grids = _build_grids([candidate.family for candidate in candidates], ways, shots)
    for candidate, cells in zip(candidates, grids, strict=True):
        for cell in cells:
            cell.validate_split(split)
            factory.validate_ways(candidate.rebuild_for_cell(cell).learner, cell)
        validate_episodes(cells[0], split)

    results = Results()
    for candidate, cells in zip(candidates, grids, strict=True):
        title = f"{candidate.name} on {factory.get_family_label(candidate.family)}"
        with open_progress_bar(title, len(cells) * episodes, enabled=progress) as progress_bar:
            results += _evaluate_grid(candidate, cells, split, device, episodes, all_metrics, progress_bar.advance)
    return results


def _build_grids(families: list[Family], ways: Sizes | None, shots: Sizes | None) -> list[list[Family]]:
    """Return each family at every combination of `ways` and `shots`.

    In a mixture, `ways` apply only to the members that have classes or arms, if any do.
    """
    has_any_ways = any(family.size[0] for family in families)
    grids = [build_cells(family, ways if family.size[0] or not has_any_ways else None, shots) for family in families]
    usage = Usage(is_training=False)
    if shots is not None and all(factory.inspect_family(family, ["shots"], usage) for family in families):
        raise UsageError(
            f"shots={format_option_value(shots)} has no effect: family.budget sets the number of labels. Remove one."
        )
    return grids


def _evaluate_grid(
    candidate: Candidate,
    cells: list[Family],
    split: str,
    device: torch.device,
    episode_count: int,
    all_metrics: bool,
    advance: Callable[[int], None],
) -> Results:
    """Score `candidate` on each of `cells`, which are one family at every combination of ways and shots."""
    results = Results()
    scorer = Scorer(candidate.learner.to(device), split, device)  # Its embedding cache is shared between the cells.
    for cell in cells:
        cell_candidate = candidate.rebuild_for_cell(cell)
        if cell_candidate.learner is not scorer.learner:
            scorer = Scorer(cell_candidate.learner.to(device), split, device)
        cell_results = evaluate_cell(cell_candidate, scorer, cell, episode_count, all_metrics, advance)
        _validate_finite_scores(cell_results)
        results += cell_results
    return results


def _validate_finite_scores(results: Results) -> None:
    for row, scores in zip(results.rows, results.scores, strict=True):
        non_finite_count = int((~np.isfinite(scores)).sum())
        if non_finite_count:
            raise DivergedError(
                f"{row.learner}'s {row.metric} is not a number in {non_finite_count} of {row.episodes} episodes at "
                f"{row.shots} shots. If it adapts by gradient steps, take fewer or smaller ones."
            )


def evaluate_cell(
    candidate: Candidate,
    scorer: Scorer,
    cell: Family,
    episodes: int,
    all_metrics: bool,
    advance: Callable[[int], None] = lambda count: None,
) -> Results:
    """Score one learner on one cell, which is a family at one combination of ways and shots.

    Args:
        candidate: The learner and its provenance.
        scorer: Plays the episodes of its split with that learner.
        cell: The family at one size.
        episodes: The number of episodes. A split with fewer distinct episodes uses all of them.
        all_metrics: Whether to add the diagnostics and the normalized score.
        advance: Called with the number of episodes in each finished batch.

    Returns:
        One row per metric. A metric that is not finite in every episode has a mean of NaN.

    Raises:
        UsageError: If a user's learner carries information from one episode to another, or the family's `ceiling` or
            `strata` returns an invalid value.
    """
    split = scorer.split
    episode_count = min(episodes, cell.get_split_info(split).max_episodes or episodes)
    if all_metrics:  # The normalized score divides by the ceiling.
        validate_ceiling_range(cell, split, episode_count)
    is_generation = get_capability(cell, GenerationWrapper) is not None
    with guard_learner_state(candidate.learner, cell):
        scores_by_metric = score_cell(
            scorer,
            cell,
            episode_count,
            all_metrics,
            advance,
            score_samples=compute_sample_scores if is_generation else None,
            baseline=factory.build_baseline_learner(cell) if all_metrics else None,
        )
    common_fields = _get_common_fields(candidate, cell, split)
    higher_is_better = _get_metric_directions(cell.spec, scores_by_metric)
    rows = []
    for metric, scores in scores_by_metric.items():
        estimate_fields = get_estimate_fields(compute_estimate(scores))
        rows.append(Row(metric=metric, higher_is_better=higher_is_better[metric], **estimate_fields, **common_fields))
    notes = [*candidate.notes, *_list_cell_notes(cell, rows[0])]
    return Results.create(rows, list(scores_by_metric.values()), notes)


def _get_common_fields(candidate: Candidate, cell: Family, split: str) -> dict[str, Any]:
    """Return the fields of `Row` that are equal for all metrics of `cell`, a family at one size."""
    learner = candidate.learner
    split_info = cell.get_split_info(split)
    ways, shots = cell.size
    return {
        "family": factory.get_family_label(cell),
        "learner": candidate.name,
        "split": split,
        "ways": ways,
        "shots": shots,
        "transductive": learner.transductive,
        "privileged": learner.privileged,
        "bound": learner.traits.has_bounded_log_prob,
        "taught": learner.taught,
        "partial": bool(split_info.caveat) or candidate.has_partial_data,
        "trained_on": candidate.trained_on,
        "seed": candidate.seed,
        "stored_by": candidate.stored_by,
        "family_version": cell.version,
        "family_options": serialize_options(get_family_options(cell)),
        "learner_options": serialize_options(learner.options),
        "left_out": split_info.excluded_classes,
        "fingerprint": compute_fingerprint(cell, split),
    }


def _get_metric_directions(spec: Spec, metric_names: Iterable[str]) -> dict[str, bool]:
    """Return whether higher is better for each metric. The target space's own metrics take precedence."""
    target_metrics = get_metrics(spec)
    directions = {name: not name.startswith(breakdown.REGRET) for name in metric_names}
    directions |= {
        "worst_tenth": target_metrics[0].higher_is_better,
        "score": True,
        "calibration": False,
        "order": False,
    }
    directions |= {metric.name: metric.higher_is_better for metric in target_metrics}
    # A breakdown such as `mse@5` has the direction of its metric.
    return {name: directions.get(name.partition("@")[0], direction) for name, direction in directions.items()}


def _list_cell_notes(cell: Family, row: Row) -> list[str]:
    """Return the non-default options and the data warnings of the family `cell`, each prefixed by its name."""
    option_names = [name for name in list_overridden_options(cell) if name not in ("ways", "shots", "path")]
    split_info = cell.get_split_info(row.split)
    notes = [
        ", ".join(f"{name}={format_option_value(row.family_options[name])}" for name in option_names),
        split_info.caveat,
        *split_info.warnings,
        _explain_missing_interval(row),
    ]
    if row.left_out:
        notes.append(f"cannot fill {cell.shots} shots and the queries, so left out, {format_class_sizes(row.left_out)}")
    return [f"{row.family}: {note}" for note in notes if note]


def _explain_missing_interval(row: Row) -> str:
    """Return why `row` has no `ci95` although it has an interval over episodes, or "" if that is not the case."""
    if row.ci95 is not None or row.ci95_episodes is None:
        return ""
    if row.sampling_units == 1:
        cause = f"every episode comes from one task or group of the {row.split} split"
    else:
        cause = f"every episode holds the same {row.sampling_units} tasks or classes"
    return f"There is no ci95, because {cause}. ci95_episodes does not extend to others."
