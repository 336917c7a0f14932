"""The benchmarks of a study: each test family with its grid of sizes and its conditions, validated before any job."""

from collections.abc import Iterator
from itertools import product
from math import log
from typing import Any, NamedTuple

from tasksuite.core.errors import UsageError
from tasksuite.options import group_options
from tasksuite.protocol import Family
from tasksuite.runs import factory
from tasksuite.runs.cells import build_cells
from tasksuite.runs.episode_validation import validate_episodes
from tasksuite.runs.mixture import Mixture
from tasksuite.spaces import Choice
from tasksuite.studies.definition import Study, is_training_option
from tasksuite.studies.entries import FamilyEntry, Options, iter_combinations
from tasksuite.studies.naming import CellId, Size, create_setting
from tasksuite.wrappers.chain import accepts_option, get_family_options, get_wrapper_options


class Condition(NamedTuple):
    """Options that are changed at test time, and the family that results."""

    options: dict[str, Any]
    family: Family


class Benchmark(NamedTuple):
    """A test family under one setting of the study's `sweep`, with the grid of (ways, shots) cells to test.

    Attributes:
        base_id: The ID from which those of its cells are derived. It has no learner.
        entry: The study's entry for the family.
        family: The family with the swept options applied.
        sizes: The (ways, shots) of each cell of the grid.
        default_size: The size in the grid that is nearest to the family's own.
        conditions: The unchanged family, then the family under each value of `test_sweep` and the unlabelled grid.
    """

    base_id: CellId
    entry: FamilyEntry
    family: Family
    sizes: list[Size]
    default_size: Size
    conditions: list[Condition]

    @property
    def name(self) -> str:
        return self.base_id.benchmark_name

    @property
    def default_cell(self) -> Family:
        """The family, configured with the ways and shots of `default_size`."""
        return self.family.with_size(*self.default_size)

    @property
    def has_rewards(self) -> bool:
        return self.family.spec.feedback == "rewards"

    @property
    def is_return_cumulative(self) -> bool:
        """Whether the main metric is a return summed over all rollouts, which grows with the shots for any learner."""
        return self.has_rewards and not get_family_options(self.family).get("updates")

    @property
    def way_noun(self) -> str:
        """The noun that reports use for a way: "arm" for a family with rewards and a `Choice` target, or else "way"."""
        return "arm" if self.has_rewards and isinstance(self.family.spec.targets, Choice) else "way"

    @property
    def shot_noun(self) -> str:
        """The noun that reports use for a shot: "shot", or for a family with rewards, "pull" or "rollout"."""
        if not self.has_rewards:
            return "shot"
        return "pull" if isinstance(self.family.spec.targets, Choice) else "rollout"

    @property
    def ways_label(self) -> str:
        """The label of an axis or column of ways."""
        return f"{self.way_noun}s"

    @property
    def shots_label(self) -> str:
        """The label of an axis or column of shots."""
        return f"{self.shot_noun}s{self._shots_suffix}"

    @property
    def _shots_suffix(self) -> str:
        """The words that follow "rollouts" in an axis label, if those serve only for adaptation and are not scored."""
        return " to adapt on" if self.has_rewards and not self.is_return_cumulative else ""

    def build_grid(self, family: Family) -> list[Family]:
        """Return `family` at each of `sizes`."""
        return [family.with_size(*size) for size in self.sizes]

    def format_size(self, size: Size) -> str:
        """Return text such as `5-way 1-shot` or `5 arms, 10 pulls`."""
        nouns = (self.way_noun, self.shot_noun)
        counts = [(count, noun) for count, noun in zip(size, nouns, strict=True) if count is not None]
        if not self.has_rewards:
            return " ".join(f"{count}-{noun}" for count, noun in counts) or "drawn sizes"
        text = ", ".join(f"{count} {noun}" if count == 1 else f"{count} {noun}s" for count, noun in counts)
        return text if size[1] is None else text + self._shots_suffix


def _iter_conditions(study: Study, entry: FamilyEntry, family: Family) -> Iterator[Condition]:
    """Yield the test-time variants of `family`: itself, each `test_sweep` value, and each unlabelled setting."""
    yield Condition({}, family)
    for key, values in study.test_sweep.items():
        if not (key.startswith("family.") and entry.accepts_option(key)):
            continue
        for value in values:
            family_options = group_options(entry.select_options({key: value}))["family"]
            changed_family = factory.build_family(family, **family_options)
            if (changed_family.size[1] is None) != (family.size[1] is None):
                raise UsageError(
                    f"test_sweep.{key}={value} switches between fixed and variable shots, so the grid does not apply. "
                    "Define a variant with that option, and name it in test_on."
                )
            if changed_family != family:
                yield Condition({key: value}, changed_family)
    if study.has_unlabelled_grid and accepts_option(family, "unlabelled"):
        defaults = get_wrapper_options(family)
        unlabelled_counts = study.unlabelled or [defaults.unlabelled]
        distractor_counts = study.distractors or [defaults.distractors]
        for unlabelled_count, distractor_count in product(unlabelled_counts, distractor_counts):
            yield Condition(
                {"family.unlabelled": unlabelled_count, "family.distractors": distractor_count},
                factory.build_family(family, unlabelled=unlabelled_count, distractors=distractor_count),
            )


def _list_sizes(study: Study, entry: FamilyEntry, family: Family) -> list[Size]:
    """Return the (ways, shots) pairs to test. The study's lists apply only where the family has a fixed number."""
    family_ways, family_shots = family.size
    ways = None if family_ways is None else study.ways
    shots = None if family_shots is None else study.shots
    return [cell.size for cell in build_cells(family, entry.variant.ways or ways, entry.variant.shots or shots)]


def _compute_log_distance(size: Size, other_size: Size) -> float:
    """Return the L1 distance between the logarithms of two sizes. A count of 0 or None is taken as 0.5."""
    return sum(abs(log((count or 0.5) / (other or 0.5))) for count, other in zip(size, other_size, strict=True))


def _build_benchmark(study: Study, entry: FamilyEntry, base_id: CellId, family: Family) -> Benchmark:
    sizes = _list_sizes(study, entry, family)
    default_size = min(sizes, key=lambda size: _compute_log_distance(size, family.size))
    benchmark = Benchmark(base_id, entry, family, sizes, default_size, list(_iter_conditions(study, entry, family)))
    for condition in benchmark.conditions:
        for cell in benchmark.build_grid(condition.family):
            cell.validate_split(study.split)
        validate_episodes(condition.family.with_size(*default_size), study.split)
    return benchmark


def _get_test_identity(mixture: Mixture) -> tuple[str, dict[str, Any]]:
    """Return a value that is equal for families with the same test episodes, up to image conversion."""
    options = mixture.get_options()
    test_options = {key: value for key, value in options.items() if key != "image" and not is_training_option(key)}
    return mixture.name, test_options


def _select_test_options(entry: FamilyEntry, options: Options) -> dict[str, Any]:
    """Return those of `options` that change the test episodes of `entry`."""
    return {
        key: value
        for key, value in options.items()
        if key.startswith("family.") and entry.accepts_option(key) and not is_training_option(key)
    }


class BenchmarkSet:
    """The benchmarks of a study's families, and of the members of its mixtures.

    Attributes:
        benchmarks: All benchmarks, by name.
        test_entries: An entry for each single family that is tested, by name.

    Raises:
        UsageError: If a family cannot fill a cell of its grid under some condition.
    """

    def __init__(self, study: Study, entries: list[FamilyEntry]) -> None:
        self._study = study
        self.benchmarks: dict[str, Benchmark] = {}
        self.test_entries = {entry.name: entry for entry in entries if not entry.mixture.is_mixed}
        self._member_names = {entry.name: self._add_members(entry) for entry in entries if entry.mixture.is_mixed}
        for name, entry in self.test_entries.items():
            for swept_values in iter_combinations(_select_test_options(entry, study.sweep)):
                self.get_benchmark(name, swept_values)

    def get_member_names(self, entry: FamilyEntry) -> list[str]:
        """Return the key in `test_entries` of each member of `entry`."""
        return self._member_names.get(entry.name, [entry.name])

    def get_benchmark(self, name: str, swept_values: Options) -> Benchmark:
        """Return the benchmark of the family `name` under `swept_values`, building it on first use."""
        entry = self.test_entries[name]
        test_options = _select_test_options(entry, swept_values)
        base_id = CellId(name, create_setting(test_options))
        benchmark_name = base_id.benchmark_name
        if benchmark_name not in self.benchmarks:
            try:
                (family,) = entry.configure_mixture(test_options).members
                self.benchmarks[benchmark_name] = _build_benchmark(self._study, entry, base_id, family)
            except UsageError as error:
                raise UsageError(f"Cannot test on {benchmark_name}: {error}") from None
        return self.benchmarks[benchmark_name]

    def _add_members(self, mixed_entry: FamilyEntry) -> list[str]:
        """Add a test entry for each member, unless one with the same episodes exists, and return their names."""
        names = []
        for label, family in mixed_entry.mixture.families.items():
            member = Mixture.from_families(family)
            identity = _get_test_identity(member)
            equal_names = [
                name for name, entry in self.test_entries.items() if _get_test_identity(entry.mixture) == identity
            ]
            if equal_names:
                names.append(label if label in equal_names else equal_names[0])
            else:
                name = f"{label} in {mixed_entry.name}" if label in self.test_entries else label
                self.test_entries.setdefault(name, FamilyEntry(name, member, mixed_entry.variant))
                names.append(name)
        return names
