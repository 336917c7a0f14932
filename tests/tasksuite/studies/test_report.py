import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest

import tasksuite as ts
from tasksuite.studies import report
from tasksuite.studies.tables import Table

pytestmark = pytest.mark.slow

# Names with characters that are special in spreadsheets, HTML, LaTeX or Matplotlib.
LEARNER_NAME = "=SUM(1)<b>R&D_5%$x^$"
FAMILY_NAME = r"_<script>\bye{#~é正"
TITLE = "<i>A & B</i>"


class ParsedPage(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tags = set()
        self.texts = set()
        self.urls = []

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.add(data)


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    study = {
        "title": TITLE,
        "families": [FAMILY_NAME],
        "test_on": ["gp"],
        "learners": [LEARNER_NAME, "nearest", "thompson"],
        "seeds": 2,
        "steps": 3,
        "episodes": 30,
        "shots": [5, 20],
        "adaptation": [0, 4],
        "freeze": True,
        "test_sweep": {"family.label_noise": [5]},
        "variants": {
            FAMILY_NAME: {"base": "line"},
            LEARNER_NAME: {"base": "maml", "train.val_episodes": 2},
            "gp": {"shots": 5},
        },
    }
    return ts.run(study, tmp_path_factory.mktemp("study") / "it's here", workers=1)


@pytest.fixture(scope="module")
def page(outcome):
    parsed_page = ParsedPage()
    parsed_page.feed((outcome.path / "report.html").read_text(encoding="utf-8"))
    return parsed_page


@pytest.fixture
def read_cell_rows(outcome, read_csv):
    """A function that returns the rows of one cell's `mse` from one of the study's CSV files."""
    cell = {"family": FAMILY_NAME, "learner": f"'{LEARNER_NAME}", "condition": "", "shots": "5", "metric": "mse"}
    return lambda name: [row for row in read_csv(outcome.path / name) if cell.items() <= row.items()]


@pytest.fixture
def episode_scores(read_cell_rows):
    """That cell's scores, of shape `[seed, episode]`."""
    return np.array([float(row["value"]) for row in read_cell_rows("episodes.csv.gz")]).reshape(2, 30)


def test_results_csv_has_every_result_field(outcome, read_csv):
    assert list(read_csv(outcome.path / "results.csv")[0]) == list(outcome.results.records()[0])


def test_results_csv_has_mean_of_each_seed(read_cell_rows, episode_scores):
    assert [float(row["mean"]) for row in read_cell_rows("results.csv")] == pytest.approx(episode_scores.mean(1))


def test_summary_csv_separates_seed_and_episode_variation(read_cell_rows, episode_scores):
    (summary,) = read_cell_rows("summary.csv")
    t_quantile = 2.04523  # 97.5%, with 29 degrees of freedom
    standard_error = episode_scores.mean(0).std(ddof=1) / 30**0.5
    assert float(summary["sd_seeds"]) == pytest.approx(episode_scores.mean(1).std(ddof=1), rel=1e-4)
    assert float(summary["ci95_episodes"]) == pytest.approx(t_quantile * standard_error, rel=1e-4)


def test_differences_csv_has_difference_of_means(read_cell_rows, episode_scores):
    (nearest_row,) = ts.evaluate("nearest", "line", episodes=30).only("mse")
    difference = float(read_cell_rows("differences.csv")[0]["difference"])
    assert difference == pytest.approx(episode_scores.mean() - nearest_row.mean)


def test_csv_files_contain_no_formula(outcome, read_csv):
    for path in [*outcome.path.glob("*.csv*"), *outcome.path.glob("tables/*.csv")]:
        assert not [text for row in read_csv(path) for text in (*row, *row.values()) if text.startswith("=")]


def test_page_escapes_names(page):
    assert not {"script", "i", "link"} & page.tags
    assert {LEARNER_NAME, FAMILY_NAME, TITLE} <= page.texts


def test_page_embeds_every_figure_and_has_no_external_url(page, outcome):
    image_urls = [url for url in page.urls if not url.startswith("#")]
    assert all(url.startswith("data:image/png") for url in image_urls)
    assert len(image_urls) == len(list(outcome.path.glob("figures/*.pdf")))


def test_page_has_expected_sections(page):
    assert {
        "Transfer",
        f"{FAMILY_NAME}: adaptation",
        f"{FAMILY_NAME}: consistency",
        f"{FAMILY_NAME}: family.label_noise and shots",
        "gp: a sample episode",
        "It needs arms with a public prior.",
        "oracle [ceiling]",
    } <= page.texts


def test_page_quotes_reproduction_command(page):
    assert """tasksuite run study.toml --out 'it'"'"'s here'""" in page.texts


def test_each_cell_is_frozen_once(outcome):
    assert len(list(outcome.path.glob("frozen/*.npz"))) == 2 * 3


def test_rerun_reuses_scores_and_removes_stale_figures(outcome, tmp_path, capsys, monkeypatch):
    directory = shutil.copytree(outcome.path, tmp_path / "copy")
    (directory / "figures/user.png").touch()
    monkeypatch.setattr(report, "build_sections", lambda report_data: [])
    assert ts.run(directory / "study.toml").results.rows == outcome.results.rows
    assert "0 cells to compute" in capsys.readouterr().err
    assert [path.name for path in directory.glob("figures/*")] == ["user.png"]


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="It needs LaTeX and poppler.")
def test_latex_compiles_with_escaped_names(outcome, tmp_path):
    command = ["pdflatex", "-halt-on-error", "-interaction=batchmode", f"-output-directory={tmp_path}", "all.tex"]
    subprocess.run(command, cwd=outcome.path / "tables", check=True)
    text = subprocess.check_output(["pdftotext", tmp_path / "all.pdf", "-"], text=True)
    for fragment in ("=SUM(1)<b>R&D", "5%$x", r"<script>\bye{#"):
        assert fragment in text


def test_browser_shows_every_image_without_horizontal_scrolling(outcome, browser):
    for width in (1400, 360):
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        browser.get((outcome.path / "report.html").as_uri())
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
        assert min(browser.execute_script("return [...document.images].map(image => image.naturalWidth)")) > 300
        assert browser.title == TITLE
        assert not browser.get_log("browser")


def test_learner_column_stays_visible_when_tables_scroll_at_phone_width(outcome, browser):
    screen = {"width": 360, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.get((outcome.path / "report.html").as_uri())
    script = """
        document.querySelectorAll(".scrollable").forEach(element => { element.scrollLeft = 10000 });
        const cells = [...document.querySelectorAll("td")].filter(cell => cell.textContent == "nearest");
        return cells.filter(cell => cell.closest("table").rows[0].cells[0].textContent != "Learner" || !cell.cellIndex)
            .map(cell => cell.getBoundingClientRect()).map(box => [box.left, box.right]);
    """
    edges = np.array(browser.execute_script(script))
    assert 0 <= edges.min() < edges.max() < 0.6 * 360


def test_every_column_but_the_learner_has_a_definition(outcome, tmp_path, report_items):
    ts.run(shutil.copytree(outcome.path, tmp_path / "copy") / "study.toml")
    columns = [column for item in report_items.values() if isinstance(item, Table) for column in item.list_columns()]
    assert {column.name for column in columns if not column.definition} == {"Learner", ""}
