import tasksuite as ts
from tasksuite.studies.cell_results import _merge_seeds
from tasksuite.studies.naming import CellId


def test_position_that_an_older_seed_lacks_is_omitted_and_not_diverged():
    results = ts.evaluate("nearest", ts.family("line", online=3), episodes=4)
    older_results = results.only("mse", "nll", "mse@1")
    cell = _merge_seeds(CellId("line"), [(None, older_results), (None, results)], "")
    assert list(cell.scores) == [row.metric for row in cell.rows] == ["mse", "nll", "mse@1"]
