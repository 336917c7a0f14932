"""Expands a study into jobs. Every learner is built here, so that invalid options raise before any job starts."""

from collections.abc import Iterator
from typing import Any

from tasksuite.core import registry
from tasksuite.core.errors import UsageError
from tasksuite.core.option_usage import refuse_unused_options
from tasksuite.core.user_methods import list_user_methods
from tasksuite.nn.parameters import has_trainable_parameters
from tasksuite.options import as_dict, group_options, replace_options
from tasksuite.protocol import Family, get_max_ways
from tasksuite.runs import cache_keys, factory, models, provenance
from tasksuite.runs.cache_keys import hash_values
from tasksuite.runs.factory import AnyLearner
from tasksuite.runs.learner_probe import probe_learner
from tasksuite.runs.mixture import Mixture, select_member_options
from tasksuite.runs.models import Model
from tasksuite.runs.records import Record, Run
from tasksuite.studies.benchmarks import Benchmark, BenchmarkSet
from tasksuite.studies.definition import Study, is_training_option
from tasksuite.studies.entries import (
    FamilyEntry,
    LearnerEntry,
    Options,
    Pair,
    count_runs_per_family,
    iter_combinations,
    resolve_entries,
)
from tasksuite.studies.evaluation_planner import EvaluationPlanner
from tasksuite.studies.jobs import Evaluation, Job, describe_model
from tasksuite.studies.labels import resolve_labels
from tasksuite.studies.naming import CellId, create_setting, make_slug
from tasksuite.studies.option_routing import OptionRouter
from tasksuite.studies.plan import Plan, StudyCandidate
from tasksuite.training.checkpoints import RESOURCE_OPTIONS
from tasksuite.training.loop import create_record
from tasksuite.training.planning import get_default_step_count
from tasksuite.training.recipe import Recipe
from tasksuite.training.trainer import Trainer
from tasksuite.training.validation import Validator

MAX_CELLS = 200_000
_SHORT_TRAINING_NOTE = (
    "Some runs trained for fewer steps than their recipes specify, so the results are a demonstration and do not "
    "show each learner's best performance."
)


def build_plan(study: Study, allows_unused_options: bool = False) -> Plan:
    """Validate `study` and expand it into jobs.

    Args:
        study: The definition.
        allows_unused_options: Whether an option without effect gives a note instead of an error, as in format 1.

    Raises:
        UsageError: If a name or an option is invalid, a family cannot fill a cell, the study is too large, or no
            learner can run on any family.
    """
    return _Planner(study).build_plan(allows_unused_options)


def _add_model_key(evaluations: list[Evaluation], model_key: str) -> list[Evaluation]:
    """Return `evaluations` with cache keys that also depend on the model."""
    return [evaluation._replace(key=hash_values(model_key, evaluation.key)) for evaluation in evaluations]


def _merge_evaluations(candidate: StudyCandidate, duplicate: StudyCandidate) -> None:
    """Add to the jobs of `candidate` the evaluations that only `duplicate` has.

    Two swept values give the same run if training ignores the option, but they can still give different test families.
    """
    for job, duplicate_job in zip(candidate.jobs, duplicate.jobs, strict=True):
        known_ids = {evaluation.cell_id for evaluation in job.evaluations}
        job.evaluations += [
            evaluation for evaluation in duplicate_job.evaluations if evaluation.cell_id not in known_ids
        ]


class _Planner:
    def __init__(self, study: Study) -> None:
        entries = resolve_entries(study)
        self._study = study
        self._learners = entries.learners
        self._benchmarks = BenchmarkSet(study, entries.all_families)
        self._training_entries = [entry for entry in entries.families if entry.has_train_split]
        self._test_only_names = {
            name
            for entry in entries.all_families
            if entry not in self._training_entries
            for name in self._benchmarks.get_member_names(entry)
        }
        self._plan = Plan(study, self._benchmarks.benchmarks, labels=resolve_labels(study, entries))
        self._router = OptionRouter(study)
        self._family_hashes = cache_keys.FamilyHashCache()
        self._evaluation_planner = EvaluationPlanner(self._plan, self._router, self._family_hashes)

    def build_plan(self, allows_unused_options: bool) -> Plan:
        self._validate_cell_count()
        candidates: dict[CellId, StudyCandidate] = {}
        families = {entry.name: entry for entry in self._training_entries} | self._benchmarks.test_entries
        for family in families.values():
            for learner in self._learners:
                try:
                    for candidate in self._iter_candidates(family, learner):
                        _merge_evaluations(candidates.setdefault(candidate.base_id, candidate), candidate)
                except UsageError as error:
                    raise UsageError(f"{learner.name} on {family.name}: {error}") from None
        self._plan.candidates = list(candidates.values())
        self._validate_jobs()
        unused_options = self._router.find_unused_options(self._plan.benchmarks.values())
        if allows_unused_options:
            for key, diagnostic in unused_options.items():
                self._plan.add_note(f"{key} has no effect: {diagnostic.reason}.")
        else:
            refuse_unused_options(unused_options)
        return self._plan

    def _validate_cell_count(self) -> None:
        benchmarks = self._plan.benchmarks.values()
        cell_count = sum(len(benchmark.sizes) * len(benchmark.conditions) for benchmark in benchmarks)
        cell_count *= count_runs_per_family(self._study, self._learners)
        if self._study.transfer:
            cell_count *= len(self._study.families)
        if cell_count > MAX_CELLS:
            raise UsageError(f"This study has {cell_count:,} cells; the maximum is {MAX_CELLS:,}. Use a smaller grid.")

    def _validate_jobs(self) -> None:
        jobs = [job for candidate in self._plan.candidates for job in candidate.jobs]
        if not any(job.evaluations for job in jobs):
            reasons = [f"{pair.learner} on {pair.family}: {pair.reason}" for pair in self._plan.skipped]
            explanation = " ".join(reasons[:3]) or "No family has a train split."
            raise UsageError(f"Nothing in this study can run. {explanation}")
        training_keys = list(filter(is_training_option, self._study.sweep))
        if training_keys and not any(job.run_name for job in jobs):
            raise UsageError(f"sweep.{training_keys[0]} has no effect, because none of these learners is trained.")

    def _iter_candidates(self, family: FamilyEntry, learner: LearnerEntry) -> Iterator[StudyCandidate]:
        for swept_values in iter_combinations(self._study.sweep | learner.variant.sweep):
            pair = Pair(family, learner, swept_values)
            options = self._collect_options(pair)
            supported_family = self._find_supported_family(pair)
            if supported_family is not None and not self._should_train(pair, supported_family, options):
                if family.mixture.is_mixed:
                    return  # An untrained learner runs on the test entry of each member instead.
                yield self._build_untrained_candidate(pair, options, supported_family)
                continue
            mixture = family.configure_mixture(swept_values)
            incompatibility = models.get_incompatibility(mixture, learner.learner)
            if incompatibility:
                self._plan.skip_pair(family.name, learner.name, f"It {incompatibility}.")
            elif family in self._training_entries:
                yield self._build_trained_candidate(pair, options, mixture)

    def _collect_options(self, pair: Pair) -> dict[str, Any]:
        """Return the pair's `learner.KEY` and `train.KEY` options.

        The order of precedence is the sweep, the learner's variant, the family's variant, and then the study.
        """
        requested_options: dict[str, Any] = {}
        for table in (self._study, pair.family.variant, pair.learner.variant):
            if table.steps:
                requested_options["train.steps"] = table.steps
            requested_options |= table.options
        requested_options.update(pair.swept_values)
        options = {
            key: value
            for key, value in pair.family.select_options(requested_options).items()
            if pair.learner.accepts_option(key) and not key.startswith("family.")
        }
        # Paths are made absolute, because a worker may have another working directory.
        if options.get("train.start"):
            options["train.start"] = replace_options(Recipe(), {"start": options["train.start"]}, "train").start
        return {key: registry.make_absolute(value) for key, value in options.items()}

    def _find_supported_family(self, pair: Pair) -> Family | None:
        """Return a family of `pair` that its learner supports, or None.

        The candidates are the members of a mixture, or a single family under each test condition and size.
        """
        families = list(pair.family.mixture.members)
        if not pair.family.mixture.is_mixed:
            benchmark = self._benchmarks.get_benchmark(pair.family.name, pair.swept_values)
            families = [benchmark.family]
            for condition in benchmark.conditions:
                families += benchmark.build_grid(condition.family)
        return next((family for family in families if not pair.learner.learner_class.objection(family.spec)), None)

    def _should_train(self, pair: Pair, family: Family, options: Options) -> bool:
        """Return whether the pair's learner must be trained.

        A learner with parameters is trained, unless it works untrained and no training split is available.
        """
        common_options = select_member_options(group_options(options)["learner"], "")
        learner = factory.build_learner(pair.learner.learner, family, common_options)
        has_training_split = pair.family in self._training_entries and self._study.split != "all"
        return has_trainable_parameters(learner) and (has_training_split or not learner.ready)

    def _build_untrained_candidate(self, pair: Pair, requested_options: Options, family: Family) -> StudyCandidate:
        options = self._router.route_to_untrained(pair, requested_options, family).options
        learner = factory.build_learner(pair.learner.learner, family, group_options(options)["learner"])
        if not list_user_methods(type(learner)):  # A crash in the user's code must fail only its own job.
            probe_learner(learner, family)

        benchmark = self._benchmarks.get_benchmark(pair.family.name, pair.swept_values)
        used_swept_values = {
            key: value
            for key, value in pair.swept_values.items()
            if options.keys() & pair.family.select_options({key: value})
        }
        setting = create_setting(used_swept_values)
        base_id = benchmark.base_id._replace(learner=pair.learner.name, learner_setting=setting)
        model_key = _hash_untrained_learner(pair.learner, learner, family)
        evaluations = list(self._evaluation_planner.iter_test_evaluations(base_id, benchmark, pair.learner, learner))
        job = Job(
            title=f"{base_id.learner_name} on {benchmark.name}",
            mixture=Mixture.from_families(benchmark.family),
            learner=pair.learner.learner,
            options=options,
            seed=None,
            run_name=None,
            model_info=describe_model(learner),
            evaluations=_add_model_key(evaluations, model_key),
            unused_keys=frozenset(requested_options).difference(options),
        )
        validation_evaluations = self._list_validation_evaluations(pair, base_id, learner)
        return StudyCandidate(pair.learner, base_id, [job], [_add_model_key(validation_evaluations, model_key)])

    def _build_trained_candidate(self, pair: Pair, requested_options: Options, mixture: Mixture) -> StudyCandidate:
        learner = pair.learner.learner
        trainer = Trainer(mixture, learner, requested_options, check_options=False, probe=False)
        options, used_swept_values = self._router.route_to_trainer(pair, requested_options, trainer)
        options |= self._compute_max_ways_options(pair, trainer, options)
        if options.keys() != requested_options.keys():
            trainer = Trainer(mixture, learner, options, check_options=False, probe=False)
        if not list_user_methods(pair.learner.learner_class):  # A crash in the user's code must fail only its own job.
            trainer.run_probes()
        Validator(trainer)  # Raises if the validation settings are invalid.
        if trainer.recipe.steps < get_default_step_count(mixture, learner, options):
            self._plan.add_note(_SHORT_TRAINING_NOTE)

        record = create_record(trainer)
        initial_run = Run(mixture, trainer.learner, record, [], None, trainer.source_history)
        test_ids = self._create_test_ids(pair, used_swept_values)
        evaluations: list[Evaluation] = []
        for name, test_id in test_ids.items():
            benchmark = self._benchmarks.get_benchmark(name, pair.swept_values)
            evaluations += self._evaluation_planner.iter_test_evaluations(test_id, benchmark, pair.learner, initial_run)
        first_member_name = self._benchmarks.get_member_names(pair.family)[0]
        base_id = test_ids[first_member_name]._replace(family=pair.family.name)
        validation_evaluations = self._list_validation_evaluations(pair, base_id, trainer.learner)

        run_prefix = self._create_run_prefix(record, trainer)
        model_info = describe_model(trainer.learner)
        candidate = StudyCandidate(pair.learner, base_id, [], [], record)
        for seed in self._study.all_seeds:
            run_name = f"{run_prefix}-seed{seed}"
            job = Job(
                title=f"{base_id.learner_name} on {base_id.benchmark_name}, seed {seed}",
                mixture=mixture,
                learner=learner,
                options=options,
                seed=seed,
                run_name=run_name,
                model_info=model_info,
                evaluations=_add_model_key(evaluations, run_name),
                unused_keys=frozenset(requested_options).difference(options),
            )
            candidate.jobs.append(job)
            candidate.validation_evaluations.append(_add_model_key(validation_evaluations, run_name))
        return candidate

    def _create_test_ids(self, pair: Pair, used_swept_values: Options) -> dict[str, CellId]:
        """Return the base ID of a trained model's cells on each family that it is tested on, by family name."""
        member_names = self._benchmarks.get_member_names(pair.family)
        applicable_values = {
            key: value
            for key, value in used_swept_values.items()
            if pair.family.accepts_option(key) and pair.learner.accepts_option(key)
        }
        setting = create_setting(applicable_values)
        test_ids = {}
        for name in self._benchmarks.test_entries:
            if name in member_names or name in self._test_only_names or self._study.transfer:
                benchmark_id = self._benchmarks.get_benchmark(name, pair.swept_values).base_id
                test_ids[name] = benchmark_id._replace(
                    learner=pair.learner.name,
                    learner_setting=tuple(item for item in setting if item not in benchmark_id.family_setting),
                    trained_on=pair.family.name,
                    is_in_domain=name in member_names,
                )
        return test_ids

    def _create_run_prefix(self, record: Record, trainer: Trainer) -> str:
        """Return `FAMILY-LEARNER-HASH`. The hash covers all inputs of training except the seed and library version."""
        ignored_keys = {*RESOURCE_OPTIONS, "train.seed"}
        families = trainer.mixture.members
        run_hash = hash_values(
            {key: value for key, value in record.get_settings().items() if key not in ignored_keys},
            cache_keys.hash_signatures(record.code),
            record.inputs,
            [self._family_hashes.get_hash(family, split) for family in families for split in ("train", "val")],
            cache_keys.list_model_revisions(trainer.learner),
        )
        family_slug = make_slug(registry.get_display_name(record.family))
        learner_slug = make_slug(registry.get_display_name(record.learner))
        return f"{family_slug}-{learner_slug}-{run_hash[:10]}"

    def _list_member_benchmarks(self, pair: Pair, mixture: Mixture) -> list[tuple[Family, Benchmark]]:
        names = self._benchmarks.get_member_names(pair.family)
        benchmarks = [self._benchmarks.get_benchmark(name, pair.swept_values) for name in names]
        return list(zip(mixture.members, benchmarks, strict=True))

    def _compute_max_ways_options(self, pair: Pair, trainer: Trainer, options: Options) -> dict[str, int]:
        """Return options that raise `learner.max_ways` to the grid's largest ways, unless the study sets it."""
        if not pair.learner.accepts_option("learner.max_ways") or any(key.endswith(".max_ways") for key in options):
            return {}
        members = self._list_member_benchmarks(pair, trainer.mixture)
        member_options = []
        for family, _ in members:
            required_ways = max(
                get_max_ways(cell) or 0
                for other_family, benchmark in members
                if models.list_tied_options(["max_ways"], family.spec, other_family.spec)
                for cell in benchmark.build_grid(benchmark.family)
            )
            max_ways = models.get_learner(trainer.learner, family).max_ways
            member_options.append({"max_ways": required_ways} if max_ways and max_ways < required_ways else {})
        merged_options = trainer.mixture.merge_member_options(member_options)
        return {f"learner.{key}": value for key, value in merged_options.items()}

    def _list_validation_evaluations(self, pair: Pair, base_id: CellId, model: Model) -> list[Evaluation]:
        """Return the evaluations on the validation split that model selection compares, or [] without `choose`."""
        if not self._study.choose:
            return []
        episode_count = pair.family.variant.get_episode_count(pair.family.name) or self._study.episodes
        evaluations = []
        for family, benchmark in self._list_member_benchmarks(pair, pair.family.configure_mixture(pair.swept_values)):
            evaluations += self._evaluation_planner.list_validation_evaluations(
                base_id, benchmark, family, models.get_learner(model, family), episode_count
            )
        return evaluations


def _hash_untrained_learner(entry: LearnerEntry, learner: AnyLearner, family: Family) -> str:
    """Return a hash of the learner's name, options, user code and pretrained models."""
    return hash_values(
        factory.get_learner_name(entry.learner),
        cache_keys.hash_options("learner", as_dict(learner.options)),
        cache_keys.hash_signatures(provenance.sign_components(Mixture.from_families(family), learner)),
        cache_keys.list_model_revisions(learner),
    )
