from tasksuite.studies.latex_tables import to_latex, to_latex_document
from tasksuite.studies.tables import LEARNER_COLUMN, Column, Table


def test_best_entry_is_bold_and_label_is_escaped():
    columns = [LEARNER_COLUMN, Column("x", best_rows=frozenset({1}))]
    lines = to_latex(Table.create("", "", columns, [["R&D", 1], ["δRL²", 2]])).splitlines()
    assert lines[4:6] == [r"R\&D & 1 \\", r"$\delta$RL\textsuperscript{2} & \textbf{\boldmath 2} \\"]


def create_curve_table(point_count):
    points = range(point_count)
    return Table("", "", ["Learner", *map(str, points)], [["maml", *points]], spanner="mse")


def test_wide_table_continues_in_a_block_with_the_learner_column():
    lines = to_latex(create_curve_table(9)).splitlines()
    assert [line for line in lines if line.startswith("maml")] == [
        r"maml & 0 & 1 & 2 & 3 & 4 & 5 & 6 \\",
        r"maml & 7 & 8 \\",
    ]


def test_document_omits_a_table_that_tex_cannot_measure():
    document = to_latex_document({"short": create_curve_table(9), "long": create_curve_table(10_000)})
    assert (r"\fitted{short}" in document, r"\fitted{long}" in document) == (True, False)
