"""Measure three public data sets, passed by path as a user would pass them: `python experiments/own_data.py`.

The output is `results/own-data.md`. `$TASKSUITE_DATA` must contain the files that the arguments below name.
"""

import json
import os
import shlex
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np

import tasksuite as ts
from tasksuite.families.image_sets import load_published_splits
from tasksuite.scoring.statistics import compute_ci95

OUTPUT_PATH = Path(__file__).with_name("results") / "own-data.md"
CIFAR_TEST_CLASSES = ",".join(load_published_splits("cifar-fs")["test"])
CIFAR_ARGUMENTS = f"$TASKSUITE_DATA/cifar100/cifar100-test.zip --set family.test={CIFAR_TEST_CLASSES}"
BANKING_PATH = "$TASKSUITE_DATA/banking77/test.csv"
BANKING_OPTIONS = {
    "family.text": "text",
    "family.label": "category",
    "learner.backbone": "hf:sentence-transformers/all-MiniLM-L6-v2",
}
BANKING_FLAGS = " ".join(f"--set {key}={value}" for key, value in BANKING_OPTIONS.items())
PRETRAINED_ARGUMENTS = {
    "CIFAR-100": f"--family {CIFAR_ARGUMENTS} --set learner.backbone=hf:facebook/dinov2-small",
    "Banking77": f"--family {BANKING_PATH} --split all {BANKING_FLAGS}",
}
PARKINSONS_ARGUMENTS = (
    "$TASKSUITE_DATA/parkinsons/parkinsons_updrs.data --set 'family.task=subject#' --set family.target=motor_UPDRS "
    "--set family.ignore=total_UPDRS,test_time --set family.fold={fold}"
)
REGRESSORS = {"ridge": "ridge", "transformer": "transformer", "pooled": "maml --set learner.inner_steps=0"}
EPISODE_COUNT = 5000
FOLD_COUNT = 5


def run_command(command: str) -> Any:
    """Run a `tasksuite` command, and return its parsed JSON output, or None if it prints nothing."""
    arguments = [os.path.expandvars(argument) for argument in shlex.split(command)]
    return json.loads(subprocess.check_output([sys.executable, "-m", *arguments], text=True) or "null")


def time_command(command: str) -> float:
    start_time = perf_counter()
    run_command(command)
    return perf_counter() - start_time


def format_estimate(values: np.ndarray) -> str:
    return f"{values.mean():.2f} ± {compute_ci95(values):.2f}"


def time_python_evaluations() -> list[float]:
    """Return the seconds of two in-process evaluations of Banking77, the first with an empty cache."""
    evaluate = ts.evaluate  # Resolves the lazy import outside the timed region.
    os.environ["TASKSUITE_CACHE"] += "-python"
    durations = []
    for _ in range(2):
        start_time = perf_counter()
        evaluate("protonet", os.path.expandvars(BANKING_PATH), split="all", shots=[1, 5], options=BANKING_OPTIONS)
        durations.append(perf_counter() - start_time)
    return durations


def measure_classification() -> list[str]:
    """Return the Markdown lines of the section on pretrained backbones."""
    template = "tasksuite eval {} {} --shots 1,5 --episodes 10000 --json"
    score_table = ["| Data | Learner | 1 shot | 5 shots |", "|---" * 4 + "|"]
    time_table = ["| Data | First | Second | Ratio | Of which starting Python and torch |", "|---" * 5 + "|"]
    for data_name, arguments in PRETRAINED_ARGUMENTS.items():
        cold = time_command(template.format("protonet", arguments))
        warm = time_command(template.format("protonet", arguments))
        startup = time_command("tasksuite eval random --family line --episodes 1 --json")
        time_table.append(f"| {data_name} | {cold:.1f} s | {warm:.1f} s | {cold / warm:.1f}x | {startup:.1f} s |")
        for learner in ("protonet", "ridge", "logistic"):
            rows = [row for row in run_command(template.format(learner, arguments)) if row["metric"] == "accuracy"]
            cells = [f"{100 * row['mean']:.2f} ± {100 * row['ci95_episodes']:.2f}" for row in rows]
            score_table.append(f"| {data_name} | `{learner}` | {' | '.join(cells)} |")
    cold, warm = time_python_evaluations()
    return [
        "## Pretrained backbones, with no training\n",
        "5-way accuracy in percent, ± `ci95_episodes`, with the classes fixed.",
        "CIFAR-100 is its test images, 100 a class,",
        "in the 20 test classes of CIFAR-FS; Banking77 is its test file, with all 77 intents. The models were",
        "pretrained on far more data, so these do not compare with learners trained from scratch.\n",
        *score_table,
        "\n```sh",
        *(template.format("LEARNER", arguments) for arguments in PRETRAINED_ARGUMENTS.values()),
        "```\n",
        "The whole `protonet` command, with an empty cache and then again. The model is already downloaded.\n",
        *time_table,
        "\nWithin Python, where torch has started, `ts.evaluate` on Banking77, at its default 1,000 episodes, takes",
        f"{cold:.1f} s and then {warm:.2f} s, a ratio of {cold / warm:.0f}x.",
    ]


def compute_subject_errors(model: str, family: Any, command_row: dict[str, Any]) -> dict[str, float]:
    """Repeat in Python the evaluation that printed `command_row`, and return the mean error of each test subject."""
    scores = ts.evaluate(model, family, episodes=EPISODE_COUNT, progress=False).scores[0]
    assert np.isclose(scores.mean(), command_row["mean"], rtol=1e-4)
    pool = family.pool("test")
    first_query_items = family.sample_indexed_episodes("test", range(EPISODE_COUNT)).query.x[:, 0]
    subject_indices = pool.get_class_indices(first_query_items).numpy()
    return {name: float(scores[subject_indices == index].mean()) for index, name in enumerate(pool.names)}


def measure_regression(runs_directory: str) -> list[str]:
    """Return the Markdown lines of the section on Parkinsons telemonitoring."""
    train_template = "tasksuite train {} {} --out {}"
    eval_template = f"tasksuite eval {{}} --episodes {EPISODE_COUNT} --json"
    subject_errors: dict[str, dict[str, float]] = defaultdict(dict)
    for fold in range(FOLD_COUNT):
        family_arguments = PARKINSONS_ARGUMENTS.format(fold=fold)
        for name, learner in REGRESSORS.items():
            run_directory = f"{runs_directory}/{name}{fold}"
            run_command(train_template.format(family_arguments, learner, run_directory))
            family = ts.load(run_directory).family
            row = run_command(eval_template.format(run_directory))[0]
            subject_errors[name] |= compute_subject_errors(run_directory, family, row)
        row = run_command(eval_template.format(f"mean --family {family_arguments}"))[0]
        subject_errors["mean"] |= compute_subject_errors("mean", family, row)

    subjects = sorted(subject_errors["mean"])
    errors = {name: np.array([values[subject] for subject in subjects]) for name, values in subject_errors.items()}
    table = ["| Learner | Squared error | Less `mean`'s | Less `pooled`'s |", "|---" * 4 + "|"]
    for name, values in errors.items():
        differences = ["" if name == other else format_estimate(values - errors[other]) for other in ("mean", "pooled")]
        table.append(f"| `{name}` | {format_estimate(values)} | {' | '.join(differences)} |")
    return [
        "\n## Parkinsons telemonitoring\n",
        f"One task a subject, 5 shots, in points of motor UPDRS squared. Each of the {len(subjects)} subjects",
        f"is tested in one of {FOLD_COUNT} folds. Intervals are 95% over subjects,",
        "and differences are paired by subject.",
        "`pooled` is one network for all subjects, under the same recipe: `maml` with no inner step. `mean`",
        "predicts the mean of the support.\n",
        *table,
        "\n```sh",
        train_template.format(PARKINSONS_ARGUMENTS.format(fold="FOLD"), "LEARNER", "RUN"),
        eval_template.format("RUN"),
        "```",
    ]


def main() -> None:
    with TemporaryDirectory() as temporary_directory:
        os.environ["TASKSUITE_CACHE"] = f"{temporary_directory}/cache"
        lines = [
            "# Results on data passed by path\n",
            "`python experiments/own_data.py` generates this page, here on two cores of an AMD EPYC (Zen 3).",
            "The data are CIFAR-100 (Krizhevsky 2009), Banking77 (Casanueva et al. 2020) and UCI's Parkinsons",
            "Telemonitoring (Tsanas and Little 2009).\n",
            *measure_classification(),
            *measure_regression(temporary_directory),
        ]
    OUTPUT_PATH.write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
