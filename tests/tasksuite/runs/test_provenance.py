"""Runs and studies notice changes to the library, the user's code and the inputs."""

import runpy
import shutil
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch

import tasksuite as ts
from tasksuite.core import versions
from tasksuite.studies import report, schedule

pytestmark = pytest.mark.slow

OPTIONS = {"train.val_episodes": 2}
FAMILY = """
from pathlib import Path
import tuning

OFFSET = float(Path(__file__).with_name("offset.txt").read_text())

def sample_constants(rng):
    while True:
        yield [rng.uniform()], tuning.get_scale() * rng.choice([-1.0, 1.0]) + OFFSET
"""
LEARNER = """
import torch
import tasksuite as ts
import tuning

class Constant(ts.FewShot):
    targets = (ts.spaces.Box,)

    def adapt(self, support):
        return support.y[:, :1]

    def answer(self, adapted, query):
        mean = torch.full_like(adapted, tuning.get_scale()).expand(-1, query.x.shape[1], -1)
        return ts.Normal(mean, torch.ones_like(mean))
"""
BACKBONE = """
from pathlib import Path
import torch
import tuning

def create_network(space):
    return torch.nn.Linear(1, 4, tuning.get_scale() > 0)

def load_network(space):
    return torch.nn.Linear(1, int(Path("width.txt").read_text()))
"""


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(report, "render_files", lambda *_: {})
    for name in ("tuning", "tuning_values"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    Path("tasks.py").write_text(FAMILY)
    Path("constant.py").write_text(LEARNER)
    Path("network.py").write_text(BACKBONE)
    Path("tuning.py").write_text("def get_scale():\n    import tuning_values\n    return tuning_values.SCALE\n")
    Path("tuning_values.py").write_text("SCALE = 1.0\n")
    Path("offset.txt").write_text("0")
    Path("width.txt").write_text("4")


@pytest.fixture
def edit_library(tmp_path, monkeypatch):
    """Return a function after which the library has one more source file."""

    def add_source_file():
        (tmp_path / "library").mkdir()
        (tmp_path / "library/fix.py").write_text("")
        directories = versions.get_library_directories() | {"fix/": tmp_path / "library"}
        monkeypatch.setattr(versions, "get_library_directories", lambda: directories)
        versions.get_library_version.cache_clear()

    yield add_source_file
    versions.get_library_version.cache_clear()


def train_run(family="line", learner="cnp", out="run", **options):
    return ts.train(family, learner, out, steps=1, options=OPTIONS | options, progress=False)


def compute_mse(family, learner, **options):
    outcome = ts.compare(family, learner, "study", episodes=5, options=options, workers=1, progress=False)
    assert not outcome.failures
    return outcome.results.only("mse")[0].mean


def test_study_recomputes_after_an_indirect_import_is_edited():
    options = {"learner.backbone": "identity"}
    Path("zero.py").write_text("def sample_zeros(rng):\n    while True:\n        yield [rng.uniform()], 0.0")
    assert compute_mse("zero.py:sample_zeros", "constant.py:Constant", **options) == pytest.approx(1)
    Path("tuning_values.py").write_text("SCALE = 3.0\n")
    assert compute_mse("zero.py:sample_zeros", "constant.py:Constant", **options) == pytest.approx(9)


def test_study_reuses_results_after_an_edit_is_undone(monkeypatch):
    expected = compute_mse("tasks.py:sample_constants", "mean")
    Path("tuning_values.py").write_text("SCALE = 2.0\n")
    assert compute_mse("tasks.py:sample_constants", "mean") == pytest.approx(4 * expected)
    Path("tuning_values.py").write_text("SCALE = 1.0\n")
    monkeypatch.setattr(schedule, "execute_job", lambda *_: pytest.fail("A job was executed again."))
    assert compute_mse("tasks.py:sample_constants", "mean") == expected


@pytest.mark.parametrize(
    ("arguments", "edited_file"),
    [
        ({"family": "tasks.py:sample_constants"}, "tasks.py"),
        ({"learner.backbone": "network.py:load_network"}, "width.txt"),
        ({"family": "line+tasks.py:sample_constants"}, "tuning_values.py"),
        ({"learner.backbone": "network.py:create_network"}, "tuning_values.py"),
    ],
)
def test_edited_file_is_named_by_train_and_load(arguments, edited_file, capsys):
    code = ["tasks.py", "network.py"]
    train_run(**arguments)
    assert not train_run(**arguments).warnings
    assert not ts.load("run", code).warnings
    Path(edited_file).write_text(Path(edited_file).read_text() + "\n")
    with pytest.raises(ts.UsageError, match=f"before a change to {edited_file}"):
        train_run(**arguments)
    assert edited_file in str(ts.evaluate("run", code=code, episodes=2))
    assert edited_file in capsys.readouterr().err


def test_configuration_that_is_read_at_import_is_read_again():
    train_run("tasks.py:sample_constants")
    Path("offset.txt").write_text("5")
    with pytest.raises(ts.UsageError, match="the definition of family or a value that it uses"):
        train_run("tasks.py:sample_constants")


@pytest.mark.parametrize(
    ("path", "expression"),
    [
        ("config/a/scale.json", "(Path(__file__).parent / 'config' / 'a' / 'scale.json').read_text()"),
        ("config/scale.json", "Path(f'{DIRECTORY}/scale.json').read_text()"),
        ("scale.py", "runpy.run_path('scale.py')"),
    ],
)
def test_file_whose_path_is_joined_from_parts_is_an_input(path, expression):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("1")
    with Path("network.py").open("a") as file:
        file.write("import runpy\nfrom pathlib import Path\nDIRECTORY = 'config'\n")
        file.write(f"def create_configured(space):\n    {expression}\n    return create_network(space)")
    train_run(**{"learner.backbone": "network.py:create_configured"})
    Path(path).write_text("2")
    with pytest.raises(ts.UsageError, match=f"before a change to {Path(path).name}"):
        train_run(**{"learner.backbone": "network.py:create_configured"})


def test_file_that_the_code_writes_is_not_an_input():
    with Path("network.py").open("a") as file:
        file.write("def create_logged(space):\n    with open('calls.txt', 'a') as log:\n")
        file.write("        print('called', file=log)\n    return create_network(space)")
    for _ in range(2):
        train_run(**{"learner.backbone": "network.py:create_logged"})


def test_moved_project_loads_without_a_warning(tmp_path):
    train_run("tasks.py:sample_constants")
    Path("moved").mkdir()
    for path in [*tmp_path.glob("*.py"), tmp_path / "offset.txt"]:
        shutil.move(path, "moved")
    assert not ts.load("run", "moved/tasks.py").warnings


def test_script_resumes_unless_its_family_changes():
    script = """
import tasksuite as ts
SCALE = 1.0
def sample_lines(rng):
    while True:
        yield [rng.uniform()], SCALE * rng.normal()
if __name__ == "__main__":
    ts.train(sample_lines, "cnp", "run", steps=1, options={"train.val_episodes": 2})
"""
    for source in (script, script + "print('Plotting.')"):
        Path("script.py").write_text(source)
        runpy.run_path("script.py", run_name="__main__")
    assert not ts.load("run", "script.py").warnings
    Path("script.py").write_text(script.replace("1.0", "1.001"))
    with pytest.raises(ts.UsageError, match="a change to the definition of family"):
        runpy.run_path("script.py", run_name="__main__")


def test_notebook_learner_is_recomputed_after_its_global_changes(monkeypatch):
    notebook = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    exec(LEARNER.replace("import tuning", "").replace("tuning.get_scale()", "SCALE"), vars(notebook))
    errors = []
    for notebook.SCALE in (0.0, 1000.0):
        errors.append(compute_mse("line", notebook.Constant, **{"learner.backbone": "identity"}))
    assert errors[0] < 100
    assert errors[1] == pytest.approx(1e6, rel=0.05)


def test_finished_run_is_refused_for_other_initial_weights():
    network = torch.nn.Linear(1, 4)
    train_run(**{"learner.backbone": network})
    train_run(**{"learner.backbone": network})
    torch.nn.init.ones_(network.weight)
    with pytest.raises(ts.UsageError, match=r"initial weights of learner\.backbone"):
        train_run(**{"learner.backbone": network})


def test_finished_run_is_refused_after_its_start_run_is_replaced():
    train_run(out="start")
    train_run(**{"train.start": "start"})
    shutil.rmtree("start")
    train_run(out="start", **{"train.seed": 1})
    with pytest.raises(ts.UsageError, match=r"changed: train\.start"):
        train_run(**{"train.start": "start"})


def test_study_recomputes_after_descriptions_change(write_classes):
    names = [f"class {index}" for index in range(18)]
    options = {"family.descriptions": "classes.csv", "family.ways": 2}
    family = str(write_classes(names=names))
    for scale in (1, 2):
        Path("classes.csv").write_text("class,size\n" + "".join(f"{name},{scale * len(name)}\n" for name in names))
        ts.compare(family, "zero-shot", "study", steps=1, episodes=2, options=options | OPTIONS, workers=1)
    assert len(list(Path("study/runs").iterdir())) == 2


def test_run_of_another_version_is_labelled_and_not_resumed(edit_library):
    version = train_run().record.version
    assert {row.stored_by for row in ts.evaluate("run", episodes=2)} == {""}
    edit_library()
    assert {row.stored_by for row in ts.evaluate("run", episodes=2)} == {version}
    with pytest.raises(ts.UsageError, match=f"trained by tasksuite 0.1.0.{version[-12:]}"):
        train_run()


def test_study_of_another_version_is_labelled_if_reopened_and_else_recomputed(edit_library, monkeypatch):
    study = {"families": "line", "learners": "cnp,mean", "steps": 1, "episodes": 2, **OPTIONS}
    version = versions.get_library_version()
    ts.run(study, "study", workers=1)
    edit_library()
    with monkeypatch.context() as patch:
        patch.setattr(schedule, "execute_job", lambda *_: pytest.fail("A job was executed again."))
        assert {row.stored_by for row in ts.run("study/study.toml").results} == {version}
    assert {row.stored_by for row in ts.run(study, "study", workers=1).results} == {""}
    assert len(list(Path("study/runs").iterdir())) == 2


def test_finished_run_is_not_rewritten():
    train_run()
    Path("run/log.jsonl").write_text("my notes")
    train_run()
    assert Path("run/log.jsonl").read_text() == "my notes"
