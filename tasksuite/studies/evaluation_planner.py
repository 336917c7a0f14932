"""Lists the evaluations of one model on one benchmark: its grid, its test-time conditions and its adaptation curve."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tasksuite.core.errors import UsageError
from tasksuite.options import as_dict, group_options
from tasksuite.protocol import Family
from tasksuite.protocol.learner_capabilities import get_adaptation_steps
from tasksuite.runs import cache_keys, factory, models, transfer
from tasksuite.runs.factory import AnyLearner
from tasksuite.runs.records import Run
from tasksuite.studies.benchmarks import Benchmark, Condition
from tasksuite.studies.entries import LearnerEntry, Options
from tasksuite.studies.jobs import Evaluation
from tasksuite.studies.naming import CellId, create_setting, format_setting
from tasksuite.studies.option_routing import OptionRouter
from tasksuite.studies.plan import Plan


class _AdaptationDefaults(NamedTuple):
    step_counts: tuple[int, ...]
    min_episodes: int


# By `Spec.feedback`. With rewards there is no default curve, and the report shows return by update instead: repeated
# steps on one batch move ever further from the policy that sampled it, and each point repeats every rollout.
_ADAPTATION_DEFAULTS = {
    "labels": _AdaptationDefaults(step_counts=(0, 1, 2, 4, 8, 16, 32), min_episodes=100),
    "rewards": _AdaptationDefaults(step_counts=(), min_episodes=30),
}


class EvaluationPlanner:
    """Creates evaluations, and records the cells that a model cannot run in `plan.skipped`.

    The key of each evaluation covers its episodes and option overrides, but not yet the model.
    """

    def __init__(self, plan: Plan, router: OptionRouter, family_hashes: cache_keys.FamilyHashCache) -> None:
        self._plan = plan
        self._study = plan.study
        self._router = router
        self._family_hashes = family_hashes

    def iter_test_evaluations(
        self, base_id: CellId, benchmark: Benchmark, entry: LearnerEntry, model_source: Run | AnyLearner
    ) -> Iterator[Evaluation]:
        """Yield a model's evaluations on the study's split.

        Args:
            base_id: The ID of its cells, without a condition or a size.
            benchmark: The test family.
            entry: The study's entry for the learner.
            model_source: A learner that needs no training, or a run with the initial weights of the one to be trained.
        """
        episode_count = self._get_episode_count(benchmark, entry)
        for condition in self._list_conditions(benchmark, entry, model_source):
            condition_id = base_id._replace(condition=create_setting(condition.options))
            overrides = group_options(benchmark.entry.select_options(condition.options))["learner"]
            family = condition.family
            if isinstance(model_source, Run):
                try:
                    family = transfer.prepare_test_family(model_source, family, self._study.split, keep_splits=False)
                except UsageError as error:
                    self._plan.skip_pair(benchmark.name, base_id.model_name, str(error))
                    continue
            cells = self._select_supported_cells(condition_id, benchmark, family, entry)
            if not cells:
                continue
            if isinstance(model_source, Run):
                learner = models.get_learner(model_source.with_options(overrides).learner, family)
            else:
                learner = factory.build_learner(entry.learner, cells[0], as_dict(model_source.options) | overrides)
            for cell in cells:
                try:
                    factory.validate_ways(learner, cell)
                except UsageError as error:
                    self._plan.skip_pair(benchmark.name, base_id.model_name, str(error))
                    continue
                yield self._create_evaluation(condition_id, cell, self._study.split, episode_count, learner, overrides)
                if base_id.is_in_domain and cell.size == benchmark.default_size and not overrides:
                    yield from self._iter_adaptation_curve(condition_id, cell, learner, episode_count)

    def list_validation_evaluations(
        self, base_id: CellId, benchmark: Benchmark, family: Family, learner: AnyLearner, episode_count: int
    ) -> list[Evaluation]:
        """Return the evaluations that `choose` compares, for one training family.

        They cover the cells of the grid that the validation split can fill and `learner` supports. If there are none,
        `family` is evaluated at its own size. A family without a validation split has no evaluations.
        """
        if "val" not in family.splits:
            return []
        cells = []
        for size in benchmark.sizes:
            try:
                cell = family.with_size(*size)
                cell.validate_split("val")
                factory.validate_ways(learner, cell)
            except UsageError:
                continue
            if not learner.objection(cell.spec):
                cells.append(cell)
        return [self._create_evaluation(base_id, cell, "val", episode_count, learner, {}) for cell in cells or [family]]

    def _get_episode_count(self, benchmark: Benchmark, entry: LearnerEntry) -> int:
        """Return the smaller of the family variant's and the learner variant's counts, or else the study's."""
        variants = (benchmark.entry.variant, entry.variant)
        counts = [variant.get_episode_count(benchmark.entry.name) for variant in variants]
        return min(filter(None, counts), default=self._study.episodes)

    def _list_conditions(
        self, benchmark: Benchmark, entry: LearnerEntry, model_source: Run | AnyLearner
    ) -> list[Condition]:
        """Return the benchmark's conditions, then those of the `test_sweep` learner options that affect the model."""
        conditions = list(benchmark.conditions)
        for key, values in self._study.test_sweep.items():
            applies = key.startswith("learner.") and entry.accepts_option(key) and benchmark.entry.accepts_option(key)
            if applies and self._router.has_test_effect(key, model_source):
                conditions += [Condition({key: value}, benchmark.family) for value in values]
        return conditions

    def _select_supported_cells(
        self, condition_id: CellId, benchmark: Benchmark, family: Family, entry: LearnerEntry
    ) -> list[Family]:
        """Return `family` at each (ways, shots) size that the learner supports, and record the others as skipped."""
        get_objection = entry.learner_class.objection
        cells = benchmark.build_grid(family)
        # A cell that is already unsupported without a condition is not reported again under every condition.
        reportable_cells = [
            cell
            for cell, unchanged_cell in zip(cells, benchmark.build_grid(benchmark.family), strict=True)
            if not (condition_id.condition and get_objection(unchanged_cell.spec))
        ]
        sizes_by_reason: dict[str, list[str]] = defaultdict(list)
        for cell in reportable_cells:
            reason = get_objection(cell.spec)
            if reason:
                sizes_by_reason[reason].append(benchmark.format_size(cell.size))
        for reason, sizes in sizes_by_reason.items():
            description = condition_id.model_name
            if condition_id.condition:
                description += f" under {format_setting(condition_id.condition)}"
            if len(sizes) < len(reportable_cells):
                description += f" ({'; '.join(sizes)})"
            self._plan.skip_pair(benchmark.name, description, f"It {reason}.")
        return [cell for cell in cells if not get_objection(cell.spec)]

    def _iter_adaptation_curve(
        self, condition_id: CellId, cell: Family, learner: AnyLearner, grid_episode_count: int
    ) -> Iterator[Evaluation]:
        """Yield an evaluation for each number of inner steps, on a tenth of the grid's episodes."""
        defaults = _ADAPTATION_DEFAULTS[cell.spec.feedback]
        step_counts = defaults.step_counts if self._study.adaptation is None else self._study.adaptation
        adaptation_steps = get_adaptation_steps(learner)
        if not step_counts or adaptation_steps is None or adaptation_steps.default_count is None:
            return
        episode_count = min(grid_episode_count, max(defaults.min_episodes, grid_episode_count // 10))
        for step_count in sorted({*step_counts, adaptation_steps.default_count}):
            is_default = step_count == adaptation_steps.default_count
            point_id = condition_id._replace(inner_steps=step_count, has_default_steps=is_default)
            overrides = {adaptation_steps.option_name: step_count}
            yield self._create_evaluation(point_id, cell, self._study.split, episode_count, learner, overrides)

    def _create_evaluation(
        self, base_id: CellId, cell: Family, split: str, episode_count: int, learner: AnyLearner, overrides: Options
    ) -> Evaluation:
        overrides_hash = cache_keys.hash_options("learner", overrides)
        key = cache_keys.hash_values(self._family_hashes.get_hash(cell, split), episode_count, overrides_hash)
        ways, shots = cell.size
        cell_id = base_id._replace(ways=ways, shots=shots)
        return Evaluation(cell_id, cell, split, episode_count, dict(overrides), key, learner.options)
