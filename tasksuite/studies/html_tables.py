"""Renders tables as HTML, for the report and for notebooks. `Markup.format` escapes every name and label."""

from collections.abc import Iterable, Iterator

from markupsafe import Markup

from tasksuite.scoring.results import NO_MATH_CLASSES
from tasksuite.studies.tables import Table, format_rows

_LONG_TEXT_LENGTH = 60
_NEWLINE = Markup("\n")


def _list_column_classes(table: Table) -> list[str]:
    classes = ["number" if table.is_numeric_column(index) else "text" for index in range(len(table.header))]
    if classes:
        classes[table.row_header_index] = "row-header"
    return classes


def _iter_header_rows(table: Table) -> Iterator[Markup]:
    if table.spanner:
        template = Markup('<tr class="spanner"><td class="row-header"></td><th colspan="{}"><span>{}</span></th></tr>')
        yield template.format(len(table.header) - 1, table.spanner)
    pairs = zip(_list_column_classes(table), table.list_headings(), strict=True)
    elements = [Markup('<th scope="col" class="{}">{}</th>').format(*pair) for pair in pairs]
    yield Markup("<tr>{}</tr>").format(Markup().join(elements))


def _iter_body_rows(table: Table) -> Iterator[Markup]:
    classes = _list_column_classes(table)
    columns = table.list_columns()
    for row_index, texts in enumerate(format_rows(table)):
        elements = []
        for text, column, column_class in zip(texts, columns, classes, strict=True):
            content = Markup("<b>{}</b>").format(text) if row_index in column.best_rows else text
            is_long = column_class == "text" and len(text) > _LONG_TEXT_LENGTH
            elements.append(Markup('<td class="{}">{}</td>').format("long-text" if is_long else column_class, content))
        yield Markup("<tr>{}</tr>").format(Markup().join(elements))


def to_html(table: Table) -> Markup:
    """Return the table in a scrollable element, followed by the definitions of its columns."""
    definitions = [Markup("<li><b>{}:</b> {}</li>").format(*pair) for pair in table.list_definitions()]
    template = Markup(
        '<div class="scrollable" tabindex="0"><table>\n<thead>{}</thead>\n<tbody>\n{}\n</tbody>\n</table></div>\n'
        '<ul class="definitions">{}</ul>'
    )
    return template.format(*map(_NEWLINE.join, (_iter_header_rows(table), _iter_body_rows(table), definitions)))


def to_notebook_html(tables: Iterable[Table], footer_lines: Iterable[str]) -> str:
    """Return each table with its title and caption, and then a paragraph for each of `footer_lines`."""
    template = Markup("<h4>{}</h4>\n<p>{}</p>\n{}")
    elements = [template.format(table.title, table.caption, to_html(table)) for table in tables]
    elements += [Markup("<p>{}</p>").format(line) for line in footer_lines]
    return str(Markup('<div class="{}">\n{}\n</div>').format(NO_MATH_CLASSES, _NEWLINE.join(elements)))
