"""Assembles a study's report, and renders it as CSV files, LaTeX tables, figures and one HTML page."""

import warnings
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from importlib import resources
from importlib.metadata import version
from io import BytesIO
from itertools import count
from typing import NamedTuple

import matplotlib
from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure

from tasksuite.core.versions import get_library_version
from tasksuite.scoring.results import Results
from tasksuite.scoring.statistics import compute_estimate, estimate_difference
from tasksuite.studies import cross_family, figures, html_tables, latex_tables, leaderboards, tables
from tasksuite.studies.benchmarks import Benchmark
from tasksuite.studies.breakdown_tables import build_breakdown_items
from tasksuite.studies.cell_results import CellResult, group_by_benchmark, group_cells, select_grids
from tasksuite.studies.charts import RC_PARAMS, Chart, has_glyphs
from tasksuite.studies.consistency import build_consistency_table
from tasksuite.studies.csv_files import render_csv_files
from tasksuite.studies.jobs import Failure
from tasksuite.studies.labels import label_cells, label_plan, label_text
from tasksuite.studies.naming import make_slug
from tasksuite.studies.plan import Plan
from tasksuite.studies.programs import build_program_tables
from tasksuite.studies.ranking import get_verdict
from tasksuite.studies.rollout_curves import build_rollout_items
from tasksuite.studies.selection import CandidateResult
from tasksuite.studies.settings_table import build_settings_table
from tasksuite.studies.shifts import build_shift_tables
from tasksuite.studies.store import StudyStore
from tasksuite.studies.tables import LEARNER_COLUMN, Column, Table, TableEntry, TableRow
from tasksuite.studies.unlabelled import build_unlabelled_items

_CSS_PIXELS_PER_INCH = 100
_LATEX_DOCUMENT_STEM = "all"


class ReportData(NamedTuple):
    """Everything that a report is built from."""

    plan: Plan
    results: Results  # one row per seed, cell and metric
    cells: list[CellResult]  # the same results, aggregated over seeds
    candidate_results: list[CandidateResult]  # of model selection
    failures: list[Failure]
    store: StudyStore


class Section(NamedTuple):
    """A heading of the report, with its figures and tables."""

    title: str
    items: list[Table | Chart]


class _EmbeddedImage(NamedTuple):
    """A chart as the HTML page shows it."""

    title: str
    caption: str
    base64_png: str
    width: int  # CSS pixels


def apply_labels(data: ReportData) -> ReportData:
    """Return `data` with the study's labels in place of its names, or `data` itself if the study has no labels."""
    if not data.plan.study.labels:
        return data
    labels = data.plan.labels
    candidate_results = [
        result._replace(
            family=label_text(result.family, labels),
            learner=label_text(result.learner, labels),
            candidate=label_text(result.candidate, labels),
        )
        for result in data.candidate_results
    ]
    cells = label_cells(data.cells, labels)
    return data._replace(plan=label_plan(data.plan), cells=cells, candidate_results=candidate_results)


def build_leaderboards(data: ReportData) -> list[Table]:
    """Return the non-empty leaderboards: across families, of mixtures, and of each benchmark."""
    grid_cells = group_by_benchmark(cell for cell in data.cells if cell.is_grid_cell)
    all_tables = [
        cross_family.build_overall_leaderboard(data.cells, data.plan),
        cross_family.build_mixtures_table(data.cells, data.plan),
    ]
    for name, benchmark in data.plan.benchmarks.items():
        if name in grid_cells:
            all_tables.append(leaderboards.build_leaderboard(benchmark, grid_cells[name], data.store))
    return [table.without_empty_columns() for table in all_tables if table.rows]


def build_sections(data: ReportData) -> Iterator[Section]:
    """Yield the sections of the report in order. A section may be empty, and a table may have no rows."""
    plan = data.plan
    cells_by_benchmark = group_by_benchmark(data.cells)
    color_order = list(dict.fromkeys(name for cells in cells_by_benchmark.values() for name in select_grids(cells)))
    shots_charts = figures.build_shots_chart(cells_by_benchmark, plan, color_order)
    yield Section("Leaderboards", [*build_leaderboards(data), *shots_charts, _build_selection_table(data)])
    yield Section("Across domains", list(cross_family.build_transfer_items(data.cells, plan)))
    yield Section("Sweeps", list(figures.build_sweep_items(data.cells, plan)))
    for name, benchmark in plan.benchmarks.items():
        if name in cells_by_benchmark:
            yield _build_benchmark_section(benchmark, cells_by_benchmark[name], data, color_order)
    columns = [Column("Family", "The test family."), LEARNER_COLUMN, Column("Reason", "Why the pair has no result.")]
    skipped_table = Table.create("Pairs that cannot run", "", columns, plan.summarize_skipped())
    yield Section("Not run", [skipped_table])


def list_notes(data: ReportData) -> list[str]:
    """Return the caveats that a reader needs in order to interpret the results."""
    notes = [*data.plan.notes, *data.results.notes]
    if any(cell.id.trained_on and len(cell.jobs) == 1 for cell in data.cells):
        notes.append("With one training seed, intervals and verdicts apply to that trained model only.")
    other_versions = sorted({row.stored_by for row in data.results if row.stored_by})
    if other_versions:
        notes.append(
            f"Learners marked with a version were trained or scored by tasksuite {', '.join(other_versions)}. "
            f"The current version is {get_library_version()}, whose results may differ."
        )
    if not has_glyphs("".join({cell.id.benchmark_name + cell.id.model_name for cell in data.cells})):
        notes.append("Figures omit characters that Matplotlib's font does not have. Set another text in `labels`.")
    for benchmark_name, cells in group_by_benchmark(cell for cell in data.cells if cell.is_grid_cell).items():
        episode_counts = {cell.id.model_name: cell.scores[cell.main_metric].episode_count for cell in cells}
        max_count = max(episode_counts.values())
        smaller_counts = [f"{name} {count:,}" for name, count in episode_counts.items() if count < max_count]
        if smaller_counts:
            notes.append(
                f"{benchmark_name}: some learners were tested on only a prefix of the {max_count:,} episodes: "
                f"{', '.join(smaller_counts)}."
            )
    diverged_cells = [cell for cell in data.cells if cell.has_diverged]
    diverged_groups = group_cells(diverged_cells, lambda cell_id: (cell_id.model_name, cell_id.benchmark_name))
    for (model_name, benchmark_name), cells in diverged_groups.items():
        cell_count = "1 cell" if len(cells) == 1 else f"{len(cells)} cells"
        notes.append(f"{model_name} on {benchmark_name} diverged to non-finite values in {cell_count}.")
    return notes


def render_files(data: ReportData, command: str, definition: str) -> dict[str, bytes]:
    """Render every file of the report.

    File names and the CSV files outside `publication/` use the study's names. Everything else uses its labels.

    Args:
        data: The study's results.
        command: The shell command that reproduces the study.
        definition: The text of its study file.

    Returns:
        The content of each file, by its path relative to the study's directory.
    """
    files = render_csv_files(data.results, data.cells)
    labelled_data = apply_labels(data)
    table_pairs: list[tuple[Table, Table]] = []  # with names, and with labels
    page_sections = []
    with matplotlib.rc_context(RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # `list_notes` reports it once.
        for section, labelled_section in _pair_sections(data, labelled_data):
            page_items: list[Table | _EmbeddedImage] = []
            for item, labelled_item in zip(section.items, labelled_section.items, strict=True):
                if isinstance(labelled_item, Chart):
                    stem = _find_unused_stem(item.title, "figures/{}.png", files)
                    title, caption, figure = labelled_item
                    png, pdf = _render_figure(figure)
                    files[f"figures/{stem}.png"] = png
                    files[f"figures/{stem}.pdf"] = pdf
                    width = round(figure.get_figwidth() * _CSS_PIXELS_PER_INCH)
                    page_items.append(_EmbeddedImage(title, caption, b64encode(png).decode(), width))
                elif isinstance(item, Table) and item.rows:
                    labelled_table = labelled_item.without_empty_columns()
                    table_pairs.append((item, labelled_table))
                    page_items.append(labelled_table)
            if page_items:
                page_sections.append((labelled_section.title, page_items))
    files |= _render_table_files(table_pairs)
    files["report.html"] = _render_page(labelled_data, page_sections, command, definition).encode()
    return files


def _pair_sections(data: ReportData, labelled_data: ReportData) -> Iterable[tuple[Section, Section]]:
    if labelled_data is data:
        return ((section, section) for section in build_sections(data))
    return zip(build_sections(data), build_sections(labelled_data), strict=True)


def _render_table_files(table_pairs: list[tuple[Table, Table]]) -> dict[str, bytes]:
    """Render the CSV and LaTeX files of each table, which is given with names and with labels."""
    files: dict[str, bytes] = {}
    stems = {}
    for index, (table, labelled_table) in sorted(enumerate(table_pairs), key=lambda item: item[1][0].is_named_last):
        stem = _find_unused_stem(table.file_title or table.title, "tables/{}.tex", files)
        files[f"tables/{stem}.csv"] = tables.to_csv(table).encode()
        files[f"tables/{stem}.tex"] = latex_tables.to_latex(labelled_table).encode()
        files[f"publication/{stem}.csv"] = tables.to_publication_csv(labelled_table).encode()
        stems[index] = stem
    tables_by_stem = {stems[index]: labelled_table for index, (_, labelled_table) in enumerate(table_pairs)}
    files[f"tables/{_LATEX_DOCUMENT_STEM}.tex"] = latex_tables.to_latex_document(tables_by_stem).encode()
    return files


def _build_selection_table(data: ReportData) -> Table:
    """Build the table of model selection: each candidate's validation score, and its test against the best."""
    selected_scores = {
        (result.family, result.learner): result.scores for result in data.candidate_results if result.is_selected
    }
    rows: list[TableRow] = []
    for result in data.candidate_results:
        validation: TableEntry = "failed"
        verdict = ""
        if result.scores is not None:
            validation = compute_estimate(result.scores)
            best_scores = selected_scores[result.family, result.learner] or result.scores
            verdict = "chosen" if result.is_selected else get_verdict(estimate_difference(result.scores, best_scores))
        training_seconds = round(sum(data.store.list_training_seconds(result.jobs)))
        rows.append([result.family, result.learner, result.candidate, validation, training_seconds, verdict])
    columns = [
        Column("Family", "The training family."),
        LEARNER_COLUMN,
        Column("Candidate", "The variant, with the values of its swept options."),
        Column("Validation", "The mean score on the validation split. Higher is better."),
        Column("Training (s)", "The total duration of its training runs, in seconds."),
        Column(""),
    ]
    caption = (
        "Model selection. The last column is the verdict of a paired test against the chosen candidate. Only chosen "
        "candidates were tested."
    )
    return Table.create("Choices", caption, columns, rows)


def _build_benchmark_section(
    benchmark: Benchmark, cells: list[CellResult], data: ReportData, color_order: list[str]
) -> Section:
    items = [
        *build_rollout_items(benchmark, cells, color_order),
        *figures.build_grid_charts(benchmark, cells, color_order),
        *figures.build_test_sweep_items(benchmark, cells, data.plan, color_order),
        *build_unlabelled_items(benchmark, cells, color_order),
        *figures.build_adaptation_items(benchmark, cells, color_order),
        *figures.build_sample_chart(benchmark, data.plan.study.split),
        build_settings_table(benchmark, cells, data.store),
        *build_shift_tables(benchmark, cells),
        *build_breakdown_items(benchmark, cells, color_order),
        *build_program_tables(benchmark, cells, data.store),
        leaderboards.build_metrics_table(benchmark, cells),
        leaderboards.build_differences_table(benchmark, cells),
        leaderboards.build_uncertainty_table(benchmark, cells),
        *leaderboards.build_grid_tables(benchmark, cells),
        build_consistency_table(benchmark, cells),
    ]
    charts_first = sorted(items, key=lambda item: isinstance(item, Table))
    return Section(benchmark.name, charts_first)


def _find_unused_stem(title: str, path_template: str, files: Mapping[str, bytes]) -> str:
    """Return the slug of `title`, with a number appended if its path under `path_template` is already in `files`."""
    slug = make_slug(title)
    stems = (slug if number == 1 else f"{slug}-{number}" for number in count(1))
    return next(stem for stem in stems if path_template.format(stem) not in files and stem != _LATEX_DOCUMENT_STEM)


def _render_figure(figure: Figure) -> tuple[bytes, bytes]:
    """Return the figure as PNG and as PDF."""
    png_buffer = BytesIO()
    figure.savefig(png_buffer, format="png")
    figure.set_layout_engine("none")  # The PDF keeps the layout that was computed for the PNG.
    pdf_buffer = BytesIO()
    figure.savefig(pdf_buffer, format="pdf", metadata={"CreationDate": None})
    return png_buffer.getvalue(), pdf_buffer.getvalue()


def _render_page(
    data: ReportData, sections: list[tuple[str, list[Table | _EmbeddedImage]]], command: str, definition: str
) -> str:
    source = resources.files("tasksuite.studies").joinpath("report.html").read_text(encoding="utf-8")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    study = data.plan.study
    return environment.from_string(source).render(
        title=study.title or f"A study of {', '.join(data.plan.benchmarks)}",
        split=study.split,
        seed_count=len(study.all_seeds),
        sections=sections,
        notes=list_notes(data),
        failures=data.failures,
        command=command,
        definition=definition,
        versions=f"tasksuite {get_library_version()}, torch {version('torch')}",
        render_table=html_tables.to_html,
    )
