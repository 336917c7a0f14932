from dataclasses import replace

import pytest

import tasksuite as ts


@pytest.fixture(scope="module")
def results():
    return ts.evaluate("nearest", "line", shots=[1, 5], episodes=4)


def test_frame_has_every_row_and_field(results):
    frame = results.to_frame()
    assert list(frame) == list(results.records()[0])
    assert frame["mean"].tolist() == [row.mean for row in results]
    assert frame.query("metric == 'mse'")["shots"].tolist() == [1, 5]


def test_empty_frame_has_the_same_columns_and_numeric_types(results):
    frame = ts.Results().to_frame()
    assert list(frame) == list(results.to_frame())
    assert (frame["seed"].dtype, frame["ci95"].dtype) == ("Int64", "float64")


def test_notebook_html_escapes_names_and_notes(results):
    row = replace(results[0], learner="<script>", mean=0.25)
    html = ts.Results((row, replace(row, metric="mse@1")), results.scores[:2], ("<i>",))._repr_html_()
    assert html.count("<td>&lt;script&gt;</td>") == 2
    assert all(fragment in html for fragment in ("<td>0.2500</td>", "<td>1: 0.250</td>", "<p>&lt;i&gt;</p>"))
