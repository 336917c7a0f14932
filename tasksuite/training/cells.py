"""The cells on which a learner trains. A cell is a family at one number of ways and shots."""

from collections.abc import Iterator
from typing import Any

from tasksuite.core.option_usage import Unused
from tasksuite.core.rng import Stream
from tasksuite.protocol import Family, Learner, is_online
from tasksuite.protocol.learner_capabilities import get_picker
from tasksuite.runs import factory
from tasksuite.sampling.plan import get_sampling_plan
from tasksuite.training.recipe import Recipe
from tasksuite.wrappers.chain import accepts_option, get_wrapper_options


def supports_subpools(family: Family) -> bool:
    """Return whether a step may sample its tasks from a subset of the classes, as `train.pool` requests."""
    plan = get_sampling_plan(family, "train")
    return plan is not None and plan.allows_subpools


def remove_label_selection(family: Family) -> Family:
    """Return `family` without active learning, so that all of its support is labelled."""
    return factory.build_family(family, active=0, budget=None, pick="auto")


def find_unused_sizes(family: Family) -> Iterator[Unused]:
    """Yield the `train` options that set a size which the episodes of `family` do not have."""
    ways, shots = family.size
    if shots is None:
        yield Unused("ways", "shots", "queries", reason="each episode of this family samples its own sizes")
    if ways is None:
        yield Unused("ways", reason="this family has no classes or arms, so it takes no ways")
    if is_online(family):
        yield Unused("shots", "queries", reason="an online episode has no support and sets its own queries")
    if not accepts_option(family, "queries"):
        yield Unused("queries", reason="this family has no option `queries`")
    if not supports_subpools(family):
        yield Unused("pool", reason="it needs a family that samples a pool's items at fixed sizes")


def build_training_cells(family: Family, recipe: Recipe, learner: Learner[Any]) -> list[Family]:
    """Build `family` at each size in `recipe.ways` x `recipe.shots`, without the features that `learner` ignores.

    Returns:
        The cells in a seeded random order. Step `i` uses cell `i % len(cells)`.
    """
    if recipe.queries:
        family = factory.build_family(family, queries=recipe.queries)
    cells = [family.with_size(ways, shots) for ways in recipe.ways or [None] for shots in recipe.shots or [None]]
    if not learner.takes_unlabelled and get_wrapper_options(family).unlabelled:
        for cell in cells:  # Training omits the unlabelled items, but evaluation will need them.
            cell.validate_split("train")
        cells = [factory.build_family(cell, unlabelled=0) for cell in cells]
    if family.spec.picks and get_picker(learner) is None:  # The learner has no selection policy to train.
        cells = [remove_label_selection(cell) for cell in cells]
    order = Stream.of("training", recipe.seed).fork("cells").each(len(cells)).order()
    return [cells[index] for index in order.tolist()]
