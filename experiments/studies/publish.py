"""Run studies and store their results beside their files: `python experiments/studies/publish.py [NAME ...]`.

The output directory of a study is `runs/NAME`. The HTML report stays there, because its sample episodes are
third-party images.
"""

import csv
import shutil
import sys
from pathlib import Path

import tasksuite as ts
from tasksuite.scoring.statistics import Estimate
from tasksuite.studies.tables import Table, format_entry

STUDIES_DIRECTORY = Path(__file__).parent


def format_markdown(table: Table) -> str:
    alignments = ["---:" if table.is_numeric_column(index) else "---" for index in range(len(table.header))]
    rows = [table.header, alignments, *([format_entry(entry) for entry in row] for row in table.rows)]
    return f"## {table.title}\n\n{table.caption}\n\n" + "\n".join(f"| {' | '.join(row)} |" for row in rows)


def build_comparison_table(study_name: str, results: ts.Results) -> Table:
    """Compare the accuracies in `results` with the rows of `published.csv` that name the study."""
    accuracies = {}
    for row in results.only("accuracy"):
        estimate = Estimate(row.mean, row.ci95, None, None, 1, 0)
        accuracies[row.family, row.learner, str(row.ways), str(row.shots)] = format_entry(estimate)
    with (STUDIES_DIRECTORY / "published.csv").open(encoding="utf-8", newline="") as file:
        published_rows = [fields for study, *fields in csv.reader(file) if study == study_name]
    rows = [[*cell, accuracies[*cell], f"{float(accuracy):.4f}", source] for *cell, accuracy, source in published_rows]
    caption = (
        "Accuracy. Each of ours is one short run, tested in every cell and with no transduction. "
        "The papers train far longer, often anew for each cell, and on other backbones."
    )
    header = ["Family", "Learner", "Ways", "Shots", "Ours", "Published", "Source"]
    return Table("Beside the published figures", caption, header, rows)


def publish_study(name: str) -> None:
    """Run the study `name`, and replace the directory of that name with its summary, tables and figures."""
    outcome = ts.run(STUDIES_DIRECTORY / f"{name}.toml")
    if outcome.failures:
        raise SystemExit(str(outcome))
    output_directory = STUDIES_DIRECTORY / name
    shutil.rmtree(output_directory, ignore_errors=True)
    shutil.copytree(outcome.path / "tables", output_directory / "tables", ignore=shutil.ignore_patterns("*.tex"))
    shutil.copy(outcome.path / "summary.csv", output_directory)

    sections = [
        f"# {name}\n\n`tasksuite run experiments/studies/{name}.toml` repeats this. "
        "[`summary.csv`](summary.csv) has every cell, and the `tables` directory has the other tables."
    ]
    if outcome.notes:
        sections.append("\n".join(f"- {note}" for note in outcome.notes))
    tables = [*outcome.leaderboards, build_comparison_table(name, outcome.results)]
    sections += [format_markdown(table) for table in tables if table.rows]
    figure_paths = [path for path in sorted(outcome.path.glob("figures/*.png")) if "sample-episode" not in path.name]
    if figure_paths:
        sections.append("## Figures")
    for path in figure_paths:
        shutil.copy(path, output_directory)
        sections.append(f"{path.stem.replace('-', ' ')}:\n\n![]({path.name})")
    (output_directory / "README.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")


if __name__ == "__main__":
    for study_name in sys.argv[1:] or sorted(path.stem for path in STUDIES_DIRECTORY.glob("*.toml")):
        publish_study(study_name)
