import shutil
import subprocess

import pytest
from markupsafe import escape

import tasksuite as ts
from tasksuite.studies import schedule
from tasksuite.studies.study_file import read_study

LEARNER_LABEL = r"=<script>δ & \bye 5%"
FAMILY_LABEL = "<i>Glyphs_1</i>"
LABELS = {"nearest": LEARNER_LABEL, "glyphs": FAMILY_LABEL}
STUDY = {"families": "glyphs", "learners": "nearest,random", "shots": [1, 5], "episodes": 40}


def read_program_csv_files(directory):
    paths = [*directory.glob("*.csv*"), *directory.glob("tables/*.csv")]
    return {path.relative_to(directory): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def unlabelled_outcome(tmp_path_factory):
    return ts.run(STUDY, tmp_path_factory.mktemp("unlabelled"), workers=1)


@pytest.fixture(scope="module")
def outcome(unlabelled_outcome, tmp_path_factory):
    """The same study with labels, in a copy of the directory. It fails if it executes a job."""
    directory = shutil.copytree(unlabelled_outcome.path, tmp_path_factory.mktemp("labelled") / "study")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(schedule, "execute_job", lambda job, store: pytest.fail("A label changed a cache key."))
        return ts.run(STUDY | {"labels": LABELS}, directory, workers=1)


@pytest.mark.slow
def test_labels_change_no_csv_file_for_programs(outcome, unlabelled_outcome):
    assert read_program_csv_files(outcome.path) == read_program_csv_files(unlabelled_outcome.path)


@pytest.mark.slow
def test_publication_csv_has_labels_as_text_and_percent(outcome, read_csv):
    row = read_csv(outcome.path / "publication/glyphs-the-grid.csv")[0]
    assert row["Learner"] == f"'{LEARNER_LABEL}"
    assert float(row["5-way 1-shot (%)"]) == pytest.approx(100 * outcome.results[0].mean)


@pytest.mark.slow
def test_report_and_notebook_show_labels_as_text(outcome):
    for html in ((outcome.path / "report.html").read_text(encoding="utf-8"), outcome._repr_html_()):
        assert f">{escape(LEARNER_LABEL)}</td>" in html
        assert f">{escape(FAMILY_LABEL)}: leaderboard<" in html
        assert [fragment for fragment in ("<script", "<i>", ">nearest<") if fragment in html] == []


@pytest.mark.slow
def test_outcome_frame_has_rows_of_summary_csv_under_names(outcome, read_csv):
    frame = outcome.to_frame()
    rows = read_csv(outcome.path / "summary.csv")
    assert list(frame) == list(rows[0])
    assert list(zip(frame["learner"], frame["mean"], strict=True)) == [
        (row["learner"], float(row["mean"])) for row in rows
    ]


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="It needs LaTeX and poppler.")
def test_latex_prints_labels_as_text(outcome, tmp_path):
    command = ["pdflatex", "-halt-on-error", "-interaction=batchmode", f"-output-directory={tmp_path}", "all.tex"]
    subprocess.run(command, cwd=outcome.path / "tables", check=True)
    assert LEARNER_LABEL in subprocess.check_output(["pdftotext", tmp_path / "all.pdf", "-"], encoding="utf-8")


@pytest.mark.slow
def test_selected_variant_has_the_label_of_its_base(run_small_study):
    variants = {"a": {"base": "maml", "learner.inner_lr": 0.01}, "b": {"base": "maml", "learner.inner_lr": 0.02}}
    outcome = run_small_study("line", "a,b", variants=variants, choose=True, labels={"maml": "MAML"})
    assert outcome.leaderboards[0].rows[0][1] == "MAML"


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"nearst": "x"}, r"labels\.nearest"),
        ({"nearest": "random"}, "two entries the label 'random'"),
        ({"nearest": "a\nb"}, "one line of text"),
        ({"nearest": " "}, "one line of text"),
        ({"nearest": 1}, "one line of text"),
        ("MAML", "must be a table"),
    ],
)
def test_invalid_labels_are_rejected_before_any_output(labels, message, tmp_path):
    with pytest.raises(ts.UsageError, match=message):
        ts.compare("line", "nearest,random", tmp_path / "study", labels=labels)
    assert not (tmp_path / "study").exists()


def test_label_that_resembles_a_path_stays_text(tmp_path):
    (tmp_path / "custom.py").touch()
    (tmp_path / "study.toml").write_text('families = "line"\nlearners = "nearest"\nlabels.nearest = "custom.py:A"')
    assert read_study(tmp_path / "study.toml").labels == {"nearest": "custom.py:A"}
