"""Routes each option of a study to the (family, learner) pairs that it affects, and finds options that affect none."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any, NamedTuple

from tasksuite.core.option_usage import Diagnostic, Diagnostics, Usage
from tasksuite.options import as_dict, group_options
from tasksuite.protocol import Family
from tasksuite.protocol.learner_capabilities import get_adaptation_steps
from tasksuite.runs import factory, models
from tasksuite.runs.factory import AnyLearner
from tasksuite.runs.mixture import Mixture
from tasksuite.runs.models import Model
from tasksuite.runs.records import Run
from tasksuite.runs.unused_options import inspect_mixture, inspect_model
from tasksuite.studies.benchmarks import Benchmark
from tasksuite.studies.definition import Study
from tasksuite.studies.entries import Options, Pair
from tasksuite.training.trainer import Trainer

_UNTRAINED = Diagnostic("none of these learners is trained", is_error=True)


class RoutedOptions(NamedTuple):
    """The options that have an effect on one pair of family and learner."""

    options: dict[str, Any]  # `learner.KEY` and `train.KEY`, under the keys of the pair's family entry
    swept_values: dict[str, Any]  # under the study's keys


class OptionRouter:
    """Tracks each option by its location in the study, such as `train.lr` or `variants.fast.sweep.train.lr`."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self._used_locations: set[str] = set()
        self._diagnostics: Diagnostics = {}
        self._has_training = False
        self._has_inner_steps = False

    def route_to_trainer(self, pair: Pair, options: Options, trainer: Trainer) -> RoutedOptions:
        """Select the options that have an effect on a pair that is trained.

        Args:
            pair: The family, the learner and the swept values.
            options: The pair's learner and train options, under the keys of `pair.family`.
            trainer: A trainer built with `options`.
        """
        self._has_training = True
        diagnostics = self._exclude_used_in_tests(
            trainer.unused_options, options, trainer.learner, trainer.mixture, Usage()
        )
        return self._select_used_options(pair, options, diagnostics)

    def route_to_untrained(self, pair: Pair, options: Options, family: Family) -> RoutedOptions:
        """Select the options that have an effect on a learner that is not trained, and that supports `family`."""
        learner_options = group_options(options)["learner"]
        learner = factory.build_learner(pair.learner.learner, family, learner_options)
        mixture = Mixture.from_families(family)
        usage = Usage(is_training=False)
        diagnostics = inspect_model(learner, mixture, learner_options, usage)
        diagnostics = self._exclude_used_in_tests(diagnostics, options, learner, mixture, usage)
        diagnostics |= {key: _UNTRAINED for key in options if key.startswith("train.") and key != "train.device"}
        return self._select_used_options(pair, options, diagnostics)

    def has_test_effect(self, key: str, model_source: Run | AnyLearner) -> bool:
        """Return whether the learner option `key` of `test_sweep` has an effect on the tests of `model_source`."""
        model = model_source.learner if isinstance(model_source, Run) else model_source
        usage = Usage(is_training=False, is_restored=isinstance(model_source, Run))
        name = key.rpartition(".")[2]
        for learner in models.list_learners(model):
            for value in self._study.test_sweep[key]:
                diagnostic = factory.inspect_learner(learner, {name: value}, usage).get(name)
                self._record_usage(f"test_sweep.{key}", diagnostic)
                if diagnostic is None:
                    return True
        return False

    def find_unused_options(self, benchmarks: Iterable[Benchmark]) -> Diagnostics:
        """Return a diagnostic for each option that has had no effect on any pair, or on any of `benchmarks`."""
        for benchmark in benchmarks:
            self._record_family_options(benchmark)
        diagnostics = {
            key: diagnostic for key, diagnostic in self._diagnostics.items() if key not in self._used_locations
        }
        if self._study.all_seeds != (0,) and not self._has_training:
            diagnostics["seeds"] = Diagnostic(
                "they seed training, and none of these learners is trained", is_error=True
            )
        if self._study.adaptation and not self._has_inner_steps:
            diagnostics["adaptation"] = Diagnostic("none of these learners takes inner steps", is_error=True)
        if self._study.transfer and len(self._study.families) == 1:
            diagnostics["transfer"] = Diagnostic(
                "it tests runs on the other families, and there is only one", is_error=True
            )
        return diagnostics

    def _exclude_used_in_tests(
        self, diagnostics: Diagnostics, options: Options, model: Model, mixture: Mixture, usage: Usage
    ) -> Diagnostics:
        """Drop the diagnostics of options that take effect when a test sweep or adaptation curve alters `model`."""
        learner = models.list_learners(model)[0]
        conditions: list[dict[str, Any]] = []
        for key, values in group_options(self._study.test_sweep)["learner"].items():
            name = key.rpartition(".")[2]
            if name in as_dict(learner.options):
                conditions += [{name: value} for value in values]
        adaptation_steps = get_adaptation_steps(learner)
        if adaptation_steps is not None:
            self._has_inner_steps = True
            if adaptation_steps.default_count == 0 and self._study.adaptation != ():
                conditions.append({adaptation_steps.option_name: 1})
        diagnostics = dict(diagnostics)
        for condition in conditions:
            unused_keys = diagnostics.keys() & options.keys()
            unused_options = group_options({key: options[key] for key in unused_keys})["learner"]
            if not unused_options:
                break
            model_options = models.get_learner_options(model, mixture)
            altered_options = {
                key: condition.get(key.rpartition(".")[2], value) for key, value in model_options.items()
            }
            altered_model = models.build_model(type(learner), mixture, altered_options)
            altered_diagnostics = inspect_model(altered_model, mixture, unused_options, usage)
            for key in {f"learner.{name}" for name in unused_options} - altered_diagnostics.keys():
                del diagnostics[key]
        return diagnostics

    def _select_used_options(self, pair: Pair, options: Options, diagnostics: Diagnostics) -> RoutedOptions:
        """Record the usage of the pair's options, and return those without a diagnostic."""
        for location, key in self._list_locations(pair.family.name, pair.learner.name):
            if not key.startswith("family.") and pair.learner.accepts_option(key):
                for pair_key in pair.family.select_options({key: None}):
                    self._record_usage(location, diagnostics.get(pair_key))
        used_options = {key: value for key, value in options.items() if key not in diagnostics}
        used_swept_values = {
            key: value
            for key, value in pair.swept_values.items()
            if diagnostics.keys().isdisjoint(pair.family.select_options({key: value}))
        }
        return RoutedOptions(used_options, used_swept_values)

    def _list_locations(self, *variant_names: str) -> Iterator[tuple[str, str]]:
        """Yield the location and key of each option that is set or swept for the study or for these variants."""
        prefixes = ["", *(f"variants.{name}." for name in variant_names)]
        for prefix, table in self._study.get_tables().items():
            if prefix in prefixes:
                yield from ((f"{prefix}{key}", key) for key in table.options)
                yield from ((f"{prefix}sweep.{key}", key) for key in table.sweep)

    def _record_family_options(self, benchmark: Benchmark) -> None:
        """Record whether each `family.KEY` option of the study has an effect on `benchmark`."""
        study = self._study
        locations = list(self._list_locations(benchmark.entry.name))
        locations += [(f"test_sweep.{key}", key) for key in study.test_sweep]
        if study.distractors:
            locations.append(("distractors", "family.distractors"))
        usage = Usage(is_training=self._has_training or study.split == "train")
        for location, key in locations:
            if not key.startswith("family."):
                continue
            entry_options = benchmark.entry.select_options({key: None})
            for entry_key, condition in product(entry_options, benchmark.conditions):
                mixture = Mixture.from_families(condition.family)
                diagnostics = inspect_mixture(mixture, group_options(entry_options)["family"], usage)
                self._record_usage(location, diagnostics.get(entry_key))

    def _record_usage(self, location: str, diagnostic: Diagnostic | None) -> None:
        """Record that the option at `location` has an effect, or else the `diagnostic` that says why it has none."""
        if diagnostic is None:
            self._used_locations.add(location)
        elif diagnostic.is_error:
            self._diagnostics.setdefault(location, diagnostic)
