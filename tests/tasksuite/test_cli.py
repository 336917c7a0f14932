import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

UNSEEDED_FAMILY = """
from dataclasses import dataclass
import torch
from tasksuite.families.curves import CurveFamily

@dataclass(frozen=True)
class Unseeded(CurveFamily):
    def evaluate_curve(self, task, x, point):
        return torch.rand(len(x), 1) * x
"""


def test_help_imports_no_torch():
    code = "import sys, tasksuite.cli; print({'torch', 'numpy', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-I", "-c", code], text=True).strip() == "set()"


def test_list_reports_incompatible_pairs_with_reasons(cli):
    pairs = {(pair["family"], pair["learner"]): pair for pair in json.loads(cli("list --json")[1])["pairs"]}
    general_learners = ("maml", "rl2", "transformer")
    incompatible = {key for key, pair in pairs.items() if pair["learner"] in general_learners and not pair["runs"]}
    assert incompatible == {("omniglot-generation", "rl2"), ("omniglot-generation", "transformer")}
    assert pairs["bandit", "protonet"]["reason"] == "needs class labels"
    assert re.search(r"Not protonet,[^:]*:\s+needs\s+class\s+labels", cli("list")[1])


def test_train_then_eval_prints_only_rows(cli):
    assert cli("train sinusoid fomaml --out run --steps 4 --shots 2:3 --set train.tasks=2")[:2] == (0, "")
    status, output, _ = cli("eval run --shots 1,4 --episodes 7 --json")
    rows = json.loads(output)
    assert status == 0 and [(row["shots"], row["metric"]) for row in rows] == [
        (1, "mse"),
        (1, "nll"),
        (4, "mse"),
        (4, "nll"),
    ]
    expected = {"family": "sinusoid", "learner": "fomaml", "split": "test", "ways": None, "episodes": 7}
    assert rows[0].items() >= expected.items() and rows[0]["learner_options"]["first_order"]


@pytest.mark.slow
def test_check_fails_with_status_1(cli):
    Path("custom.py").write_text(UNSEEDED_FAMILY)
    status, output, _ = cli("check custom.py:Unseeded")
    assert status == 1 and "global random generator" in output
    assert cli("check line")[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("train sinusiod maml --out run", "Did you mean 'sinusoid'"),
        ("train sinusoid MAML --out run", "Did you mean 'maml'"),
        ("train sinusoid maml --out run --set learner.inner_step=2", "Did you mean 'learner.inner_steps'"),
        ("train sinusoid maml --out run --set trian.lr=2", "Did you mean 'train'"),
        ("train sinusoid maml --out run --set lr=2", "train.lr"),
        ("train sinusoid maml --out run --set train.lr", "KEY=VALUE"),
        ("train sinusoid maml --out run --set train.lr=nan", "train.lr cannot be"),
        ("train sinusoid maml --out run --set train.device=gpu", "Choose auto, cpu, cuda"),
        ("train sinusoid maml --out run --set learner.backbone=conv4", "needs images"),
        ("train sinusoid maml --out run --steps 0", "train.steps cannot be"),
        ("train sinusoid maml --out run --ways 5", "takes no ways"),
        ("train sinusoid protonet --out run", "needs class labels. These can: maml"),
        ("train sinusoid posterior --out run", "nothing to train"),
        ("train glyphs protonet --out run --shots 30", "has 20. Lower the shots"),
        ("train glyphs transformer --out run --ways 9 --set learner.max_ways=8", "learner.max_ways=9"),
        ("train bandit rl2 --out run --set train.repeats=9", "multiple of train.repeats"),
        ("train missing.py:Mine maml --out run", "no file 'missing.py'"),
        ("eval nearest --family glyphs --ways 401", "has 400 classes"),
        ("eval nearest --family glyphs --split dev", "Choose from: test, train, val"),
        ("eval nearest --family glyphs --episodes 0", "Episodes must be"),
        ("eval nearest", "--family"),
        ("eval protonet --family glyphs", "Train it first"),
        ("eval runs/none", "is not a directory"),
        ("eval thomson", "Did you mean 'thompson'"),
        ("show line --out line.txt", ".png"),
        ("check glyps", "Did you mean 'glyphs'"),
    ],
)
def test_usage_error_prints_its_cause_and_exits_with_status_2(cli, command, expected_message):
    status, output, errors = cli(command)
    assert (status, output) == (2, "") and expected_message in errors
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_process_exit_flushes_files_that_user_code_left_open(tmp_path):
    (tmp_path / "user.py").write_text("log = open('log.txt', 'w')\nlog.write('flushed')\n")
    for learner, expected_message in (("nothing", "nothing"), ("user.py:absent", "absent")):
        command = [sys.executable, "-m", "tasksuite", "eval", learner, "--family", "line"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 2 and expected_message in result.stderr
    assert (tmp_path / "log.txt").read_text() == "flushed"
