"""Renders tables as LaTeX. Names and labels from the user are escaped."""

import re
from collections.abc import Iterator, Sequence
from itertools import batched

from tasksuite.studies.tables import Table, format_rows

_MAX_BLOCK_COLUMNS = 7  # besides the learner's
_MAX_DOCUMENT_TABLE_LINES = 1000  # TeX cannot measure a box that is much higher.
_GREEK_LETTERS = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
_GREEK_COMMANDS = (  # noqa: SIM905
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon varphi chi "
    "psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
).split()

# pandas' `Styler` is not used because its escaping misses `<`, `>`, `|`, `[`, `*`, `--` and line breaks.
_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "\n": " ", "\r": " ", "-": "-{}"}
    | {"[": "{[}", "*": "{*}"}  # At the start of a row, these would be parsed as arguments of the preceding `\\`.
    | {letter: f"$\\{command}$" for letter, command in zip(_GREEK_LETTERS, _GREEK_COMMANDS, strict=True)}
    | {"²": r"\textsuperscript{2}", "³": r"\textsuperscript{3}", "†": r"\dag{}", "‡": r"\ddag{}"}
)
_PDFLATEX_CHARACTERS = re.compile(r"[\x00-\x7f±À-ÏÑ-ÖØ-Ýß-ïñ-öø-ý]")  # those that its default fonts have


def _escape_text(text: str) -> str:
    return text.translate(_ESCAPES)


def _iter_formatted_rows(table: Table) -> Iterator[list[str]]:
    columns = table.list_columns()
    for row_index, (row, texts) in enumerate(zip(table.rows, format_rows(table), strict=True)):
        formatted_row = []
        for entry, text, column in zip(row, texts, columns, strict=True):
            source = _escape_text(text) if isinstance(entry, str) else text.replace("±", r"$\pm$").replace("-", "$-$")
            formatted_row.append(rf"\textbf{{\boldmath {source}}}" if row_index in column.best_rows else source)
        yield formatted_row


def _split_into_blocks(table: Table) -> list[list[int]]:
    """Return the column indices of each block. A wide table with a spanner continues below, with its first column."""
    indices = list(range(len(table.header)))
    if not table.spanner or len(indices) == 1:
        return [indices]
    return [[0, *batch] for batch in batched(indices[1:], _MAX_BLOCK_COLUMNS, strict=False)]


def _join_entries(row: Sequence[str], indices: Sequence[int]) -> str:
    return " & ".join(row[index] for index in indices) + r" \\"


def to_latex(table: Table) -> str:
    r"""Return a `tabular` environment for `\input` into a paper. It requires the booktabs package."""
    headings = [_escape_text(heading) for heading in table.list_headings()]
    rows = list(_iter_formatted_rows(table))
    blocks = _split_into_blocks(table)
    alignments = "".join("r" if table.is_numeric_column(index) else "l" for index in blocks[0])
    lines = [rf"\begin{{tabular}}{{{alignments}}}", r"\toprule"]
    if table.spanner and len(alignments) > 1:
        lines.append(rf" & \multicolumn{{{len(alignments) - 1}}}{{c}}{{{_escape_text(table.spanner)}}} \\")
        lines.append(rf"\cmidrule(l){{2-{len(alignments)}}}")
    for block_index, indices in enumerate(blocks):
        if block_index:
            lines.append(r"\midrule")
        lines += [_join_entries(headings, indices), r"\midrule", *(_join_entries(row, indices) for row in rows)]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"]) + "\n"


def to_latex_document(tables: dict[str, Table]) -> str:
    """Return a document that includes each table from the file named by its key, scaled down to fit the page."""
    sources = {stem: to_latex(table) for stem, table in tables.items()}
    body = []
    for stem, table in tables.items():
        heading = rf"\textbf{{{_escape_text(table.title)}.}} {_escape_text(table.caption)}"
        content = rf"\fitted{{{stem}}}"
        if sources[stem].count("\n") > _MAX_DOCUMENT_TABLE_LINES:
            content = rf"\par The table is too long for a page. It is in \texttt{{{stem}.tex}}.\par"
        definitions = " ".join(
            rf"\emph{{{_escape_text(term)}:}} {_escape_text(definition)}"
            for term, definition in table.list_definitions()
        )
        footer = rf"\smallskip\footnotesize {definitions}"
        body.append(rf"\noindent\begin{{minipage}}{{\linewidth}}{heading}{content}{footer}\end{{minipage}}\par\bigskip")
    # pdfLaTeX stops at a character that has no glyph, so those are printed as code points.
    missing_characters = set(_PDFLATEX_CHARACTERS.sub("", "".join([*sources.values(), *body])))
    code_points = sorted(f"{ord(character):04X}" for character in missing_characters)
    preamble = [
        r"\documentclass{article}",
        r"\usepackage{booktabs,graphicx,iftex}",
        *(rf"\ifPDFTeX\DeclareUnicodeCharacter{{{code}}}{{[U+{code}]}}\fi" for code in code_points),
        r"\usepackage[margin=2cm]{geometry}",
        r"\newsavebox{\content}",
        r"\newcommand{\fitted}[1]{\sbox{\content}{\input{#1}}%",
        r"  \ifdim\wd\content>\linewidth\sbox{\content}{\resizebox{\linewidth}{!}{\usebox{\content}}}\fi",
        r"  \ifdim\ht\content>0.4\textheight\sbox{\content}{\resizebox{!}{0.4\textheight}{\usebox{\content}}}\fi",
        r"  \par\medskip\noindent\usebox{\content}\par}",
    ]
    return "\n".join([*preamble, r"\begin{document}", *body, r"\end{document}"]) + "\n"
