"""Evaluation cells. A cell is a family at one combination of ways and shots."""

from collections.abc import Mapping
from itertools import product
from typing import Any

from tasksuite.core.errors import UsageError
from tasksuite.options import Sizes, group_options, parse_sizes
from tasksuite.protocol import Family
from tasksuite.runs import factory
from tasksuite.runs.memory_limits import validate_episode_size

MAX_EPISODES = 10_000_000


def build_cells(family: Family, ways: Sizes | None, shots: Sizes | None) -> list[Family]:
    """Return `family` at every combination of `ways` and `shots`, with the shots varying fastest.

    Args:
        family: The family to resize.
        ways: One or more numbers of ways, or `None` for the family's own.
        shots: One or more numbers of shots, or `None` for the family's own.

    Raises:
        UsageError: If a size is invalid for the family, or an episode would exceed the memory limits.
    """
    way_counts = (None,) if ways is None else parse_sizes(ways)
    shot_counts = (None,) if shots is None else parse_sizes(shots)
    cells = [family.with_size(way_count, shot_count) for way_count, shot_count in product(way_counts, shot_counts)]
    for cell in cells:
        validate_episode_size(cell)
    return cells


def build_single_cell(
    family: Any, ways: Sizes | None, shots: Sizes | None, options: Mapping[str, Any] | None
) -> Family:
    """Build a family at one size, for a command that takes a single number of ways and of shots.

    Args:
        family: Anything that `tasksuite.family` takes.
        ways: One number of ways, or `None` for the family's own.
        shots: One number of shots, or `None` for the family's own.
        options: Options with the keys `family.KEY`.

    Raises:
        UsageError: If `ways` or `shots` holds several numbers, or the family cannot be built.
    """
    family_options = group_options(options, only="family")["family"]
    cells = build_cells(factory.family(family, **family_options), ways, shots)
    if len(cells) > 1:
        raise UsageError(
            f"This command takes episodes of one size; got ways={ways} and shots={shots}. Give one number for each."
        )
    return cells[0]


def validate_episode_count(episode_count: int) -> None:
    """Check the `episodes` argument of a command.

    Raises:
        UsageError: If `episode_count` is not between 1 and `MAX_EPISODES`.
    """
    if not 1 <= episode_count <= MAX_EPISODES:
        raise UsageError(f"Episodes must be from 1 to {MAX_EPISODES:,}; got {episode_count}.")
