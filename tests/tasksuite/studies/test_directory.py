import pytest

import tasksuite as ts
from tasksuite.core import atomic_io
from tasksuite.studies import report, schedule


@pytest.fixture
def run_study(tmp_path, monkeypatch):
    """A function that runs a study whose report is `results.csv` and a table named after its number of episodes."""

    def render_files(report_data, *_):
        episodes = report_data.plan.study.episodes
        return {"results.csv": str(episodes).encode(), f"tables/{episodes}.tex": b"table"}

    monkeypatch.setattr(report, "render_files", render_files)
    return lambda episodes: ts.compare("line", "mean", tmp_path, episodes=episodes, progress=False)


def test_directory_with_other_files_is_refused(tmp_path):
    (tmp_path / "results.csv").write_text("user")
    with pytest.raises(ts.UsageError, match="holds other files"):
        ts.compare("line", "random", tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user"]


def test_study_replaces_its_files_and_keeps_others(run_study, tmp_path):
    run_study(2)
    (tmp_path / "tables/user.tex").write_text("user")
    run_study(3)
    assert (tmp_path / "results.csv").read_text() == "3"
    assert "episodes = 3" in (tmp_path / "study.toml").read_text()
    assert sorted(path.name for path in tmp_path.glob("tables/*")) == ["3.tex", "user.tex"]


@pytest.mark.parametrize("name", ["study.toml", "results.csv", "tables/2.tex", "failures.txt"])
def test_edited_file_is_refused_before_work_starts(name, run_study, tmp_path, monkeypatch):
    run_study(2)
    (tmp_path / name).write_text("# user")
    monkeypatch.setattr(schedule, "execute_job", lambda *_: pytest.fail("A job was started."))
    with pytest.raises(ts.UsageError, match=name):
        run_study(3)
    assert (tmp_path / name).read_text() == "# user"


def test_user_file_with_the_name_of_a_new_table_is_kept(run_study, tmp_path):
    run_study(2)
    (tmp_path / "tables/3.tex").write_text("user")
    with pytest.raises(ts.UsageError, match=r"3\.tex was not written by tasksuite"):
        run_study(3)
    assert [(tmp_path / name).read_text() for name in ("tables/3.tex", "results.csv")] == ["user", "2"]


def test_edited_study_file_runs_and_stays_protected(run_study, tmp_path):
    run_study(2)
    study_file = tmp_path / "study.toml"
    study_file.write_text("# My comment.\n" + study_file.read_text())
    ts.run(study_file)
    with pytest.raises(ts.UsageError, match=r"study\.toml may have been edited"):
        run_study(2)


@pytest.mark.slow
@pytest.mark.parametrize("write_count", range(9))
def test_interrupted_study_accepts_its_files(write_count, run_study, tmp_path, monkeypatch):
    run_study(2)
    write_file = atomic_io.write_file
    written_paths = []

    def write_or_interrupt(path, content):
        if len(written_paths) == write_count:
            raise KeyboardInterrupt
        written_paths.append(path)
        write_file(path, content)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(atomic_io, "write_file", write_or_interrupt)
        run_study(3)
    run_study(4)
    assert [path.name for path in tmp_path.glob("tables/*")] == ["4.tex"]
