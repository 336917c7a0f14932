"""The distributions of programs and of input grids in each difficulty tier. All ranges are inclusive."""

from typing import NamedTuple

# The first support grids of a task, which together cover every branch. They are sampled even if `shots` is smaller.
COVERAGE_GRID_COUNT = 5


class ProgramDistribution(NamedTuple):
    """The parameters of the program sampler."""

    statement_range: tuple[int, int]
    straight_line_percent: int  # The percentage of programs that have only actions.
    construct_range: tuple[int, int]  # The number of loops and branches in the other programs.
    depth_range: tuple[int, int]
    max_repeat_count: int  # The minimum is 2.

    def with_longer_programs(self) -> ProgramDistribution:
        """Return the distribution of the `longer` split, with 1 to 4 statements more than this one's maximum."""
        _, max_statements = self.statement_range
        return self._replace(statement_range=(max_statements + 1, max_statements + 4))

    def with_deeper_programs(self) -> ProgramDistribution:
        """Return the distribution of the `deeper` split, nested one level deeper than this one's maximum."""
        depth = self.depth_range[1] + 1
        min_statements, max_statements = self.statement_range
        return self._replace(
            statement_range=(max(min_statements, depth + 2), max_statements),
            straight_line_percent=0,
            construct_range=(depth, depth),
            depth_range=(depth, depth),
        )


class GridDistribution(NamedTuple):
    """The parameters of the grid sampler."""

    side_range: tuple[int, int]
    is_shifted: bool = False  # For the `unusual` split: corridors, dense walls or high marker counts.


class Tier(NamedTuple):
    """A difficulty level, selected by `family.tier`: the distribution of programs and the range of grid sides."""

    programs: ProgramDistribution
    side_range: tuple[int, int]


TIERS = {
    "easy": Tier(ProgramDistribution((2, 6), 25, (1, 1), (1, 1), 5), side_range=(4, 8)),
    "medium": Tier(ProgramDistribution((5, 10), 0, (1, 2), (1, 2), 6), side_range=(4, 12)),
    "hard": Tier(ProgramDistribution((6, 20), 0, (2, 4), (2, 4), 10), side_range=(2, 16)),
}
