import os
import signal
import subprocess
import sys
import time
from types import ModuleType

import pytest

import tasksuite as ts

pytestmark = pytest.mark.usefixtures("skip_report")
SMALL_STUDY = {"steps": 2, "episodes": 10, "options": {"train.val_episodes": 2}, "workers": 1}
LEARNERS_SOURCE = """
import os
from tasksuite.agents.gradient.maml import MAML

class Raising(MAML):
    def predict(self, state, query):
        raise RuntimeError("invalid <b>state</b>")

class Crashing(MAML):
    def predict(self, state, query):
        os._exit(9)

class Working(MAML):
    steps_option = None
"""
NOTEBOOK_SOURCE = """
from tasksuite.families.curves import Line
class Scaled(Line):
    SLOPE = {slope}
    def evaluate_curve(self, task, x, point):
        return self.SLOPE * x
"""


def get_modification_times(directory):
    paths = [*directory.glob("scores/*"), *directory.glob("runs/*/weights*")]
    return {path: path.stat().st_mtime_ns for path in paths}


@pytest.mark.slow
def test_extended_study_computes_only_new_results(tmp_path):
    ts.compare("line", "rl2", tmp_path, **SMALL_STUDY)
    previous_times = get_modification_times(tmp_path)
    outcome = ts.compare("line", "rl2,nearest", tmp_path, seeds=2, **SMALL_STUDY)
    current_times = get_modification_times(tmp_path)
    assert previous_times.items() < current_times.items()
    assert len(current_times) == 2 + 3  # runs and score files
    assert len(outcome.results.only("mse")) == 3


@pytest.mark.slow
def test_corrupt_score_file_is_recomputed(tmp_path):
    outcome = ts.compare("line", "nearest", tmp_path, episodes=10)
    (path,) = tmp_path.glob("scores/*")
    path.write_bytes(path.read_bytes()[:-9])
    assert ts.compare("line", "nearest", tmp_path, episodes=10).results.rows == outcome.results.rows


@pytest.mark.slow
def test_edited_code_invalidates_stored_run(tmp_path):
    for comment in ("", "# edited"):
        (tmp_path / "learners.py").write_text(LEARNERS_SOURCE + comment)
        ts.compare("line", f"{tmp_path}/learners.py:Working", tmp_path / "out", **SMALL_STUDY)
    assert len(list(tmp_path.glob("out/runs/*"))) == 2


@pytest.mark.slow
def test_class_redefined_in_notebook_invalidates_stored_scores(tmp_path, monkeypatch):
    notebook = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    mean_errors = []
    for slope in (1, 2):
        exec(NOTEBOOK_SOURCE.format(slope=slope), vars(notebook))
        mean_errors.append(ts.compare(notebook.Scaled(), "random", tmp_path, episodes=5).results[0].mean)
    assert mean_errors[1] == pytest.approx(4 * mean_errors[0])


@pytest.mark.slow
def test_exception_or_crash_fails_only_its_job(tmp_path, cli):
    (tmp_path / "learners.py").write_text(LEARNERS_SOURCE)
    learners = "learners.py:Crashing,learners.py:Raising,learners.py:Working,nearest"
    status, output, _ = cli(f"compare line --learners {learners} --steps 2 --episodes 5 --workers 2 --out out")
    assert status == 1
    assert "FAILED: learners.py:Crashing on line, seed 0. Its process died" in output
    assert "FAILED: learners.py:Raising on line, seed 0. RuntimeError: invalid <b>state</b>" in output
    assert len(list(tmp_path.glob("out/scores/*"))) == 2
    assert 'raise RuntimeError("invalid' in (tmp_path / "out/failures.txt").read_text()


@pytest.mark.slow
def test_killed_study_resumes_with_same_results(tmp_path):
    study_path = tmp_path / "study.toml"
    study_path.write_text(
        'families = "line"\nlearners = "rl2"\nseeds = 2\nsteps = 300\nepisodes = 10\n'
        "learner.width = 8\ntrain.validate_every = 20\ntrain.val_episodes = 2"
    )
    command = [sys.executable, "-m", "tasksuite", "run", study_path, "--out", tmp_path / "killed", "--workers", "2"]
    with subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}) as process:
        while not any(log_path.stat().st_size for log_path in tmp_path.glob("killed/runs/*/log.jsonl")):
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(signal.SIGKILL)
    assert not (tmp_path / "killed/report.html").exists()
    resumed = ts.run(study_path, tmp_path / "killed", workers=1)
    uninterrupted = ts.run(study_path, tmp_path / "uninterrupted", workers=1)
    assert not resumed.failures
    expected_means = [row.mean for row in uninterrupted.results]
    assert [row.mean for row in resumed.results] == pytest.approx(expected_means, rel=1e-2, abs=1e-3)
