"""The settings in which the learners of one leaderboard differ."""

from typing import Any

from tasksuite.scoring.results import format_option_value
from tasksuite.studies.benchmarks import Benchmark
from tasksuite.studies.cell_results import CellResult, select_grids
from tasksuite.studies.store import StudyStore
from tasksuite.studies.tables import LEARNER_COLUMN, Column, Table, TableRow

_SEED_KEY = "train.seed"


def _collect_settings(cell: CellResult, store: StudyStore) -> dict[str, Any]:
    """Return the resolved learner options and, for a trained learner, the resolved recipe."""
    record = store.read_record(cell.jobs[0])
    groups = {"train": record.train if record else {}, "learner": cell.main_row.learner_options}
    return {f"{group}.{name}": value for group, options in groups.items() for name, value in options.items()}


def _format_value(value: Any) -> str:
    return "none" if value is None else format_option_value(value) or "none"


def build_settings_table(benchmark: Benchmark, cells: list[CellResult], store: StudyStore) -> Table:
    """Build a table with a column for each setting that two or more learners have, with different values.

    Args:
        benchmark: The test family.
        cells: Its cells.
        store: The study's runs.
    """
    settings = {name: _collect_settings(grid[0], store) for name, grid in select_grids(cells).items()}
    keys = dict.fromkeys(key for options in settings.values() for key in options if key != _SEED_KEY)
    differing_keys = []
    for key in sorted(keys, key=lambda key: not key.startswith("train.")):
        values = [options[key] for options in settings.values() if key in options]
        if any(value != values[0] for value in values):
            differing_keys.append(key)
    rows: list[TableRow] = [
        [name, *(_format_value(options[key]) if key in options else None for key in differing_keys)]
        for name, options in settings.items()
        if options.keys() & differing_keys
    ]
    definition = "The value of this option of the training recipe or the learner."
    columns = [LEARNER_COLUMN, *(Column(key, definition, csv_key=(key,)) for key in differing_keys)]
    caption = (
        "A difference between these learners may come from these settings, and not from the method. "
        "An empty entry is a setting that the learner does not have."
    )
    table = Table.create(f"{benchmark.name}: settings that differ", caption, columns, rows)
    return table._replace(spanner="Setting", csv_key_header=["Setting"])
