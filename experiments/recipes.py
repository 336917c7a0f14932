"""Train and evaluate the default recipes: `python experiments/recipes.py [FAMILY-LEARNER ...]`.

Each result is written to `results/FAMILY-LEARNER.json` with its commands, and `results/README.md` tabulates them.
"""

import json
import platform
import shlex
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

import tasksuite as ts
from tasksuite.scoring.results import format_significant

OUTPUT_DIRECTORY = Path(__file__).with_name("results")
GENERAL_LEARNERS = ("maml", "fomaml", "recurrent", "transformer")
# The per-rollout and per-instance metrics to store, by family.
STAGE_METRICS = {"dark-room": ["return@10"], "omniglot": ["accuracy@1", "accuracy@2", "accuracy@5", "accuracy@10"]}

# Flags of `tasksuite eval`.
EPISODES_200 = "--episodes 200"
EPISODES_1K = "--episodes 1000"
EPISODES_2K = "--episodes 2000"
EPISODES_10K = "--episodes 10000"
EPISODES_20K = "--episodes 20000"
GRID_FLAGS = f"--ways 5,20 --shots 1,5 {EPISODES_10K}"
ONE_SHOT_FLAGS = f"--ways 5,20 --shots 1 {EPISODES_2K}"
LONG_BANDIT_FLAGS = f"--ways 5,10 --shots 100 {EPISODES_20K}"
UPDATE_FLAGS = [f"{EPISODES_1K} --set family.updates={count}" for count in (1, 2)]
ONLINE_FLAGS = [EPISODES_1K, "--ways 15 --episodes 300 --set family.online=100"]

# Flags of `tasksuite train`.
NO_ADAPTATION_FLAGS = {"rl2": "--set learner.remember=false", "maml": "--set learner.inner_steps=0"}
CART_POLE_FLAGS = "--set family.system=cartpole --set train.queries=10"
# The best setting without `learner.by_cost` on the validation split.
PLAIN_STEP_FLAGS = (
    "--steps 120 --set learner.by_cost=false --set learner.inner_lr=0.03 --set learner.later=0.35 "
    "--set family.updates=2 --set train.update=ppo --set train.epochs=1 --set train.lr=0.01 --set train.practice=0.3 "
    "--set train.smoothing=1 --set train.queries=6"
)
ALPHABET_FLAGS = (
    "--steps 300 --ways 10 --shots 20 --set family.classes=alphabets --set train.tasks=2 --set train.pool=10 "
    "--set train.queries=5 --set train.val_episodes=100"
)
ZERO_SHOT_FLAGS = (
    "--set family.descriptions=names --set family.shots=0 --set learner.backbone=hf:facebook/dinov2-small "
    "--set learner.describer=hf:sentence-transformers/all-MiniLM-L6-v2"
)


class Case(NamedTuple):
    """One learner on one family. Each element of `eval_flags` is the flags of one evaluation."""

    family: str
    learner: str
    eval_flags: tuple[str, ...]
    variant: str = ""
    train_flags: str = ""

    @property
    def name(self) -> str:
        return "-".join((self.family, self.learner, *self.variant.split()))


def list_cases(
    family: str, learners: Iterable[str], *eval_flags: str, variant: str = "", train_flags: str = ""
) -> list[Case]:
    return [Case(family, learner, eval_flags, variant, train_flags) for learner in learners]


def list_ablation_cases(family: str, eval_flags: str) -> list[Case]:
    """Return the cases of `rl2` and `maml`, each with and without adaptation."""
    cases = list_cases(family, NO_ADAPTATION_FLAGS, eval_flags)
    for learner, train_flags in NO_ADAPTATION_FLAGS.items():
        cases.append(Case(family, learner, (eval_flags,), "not adapting", train_flags))
    return cases


CASES = [
    *list_cases("omniglot", ("protonet", "ridge", "logistic", "recurrent", "transformer", "nearest"), GRID_FLAGS),
    *list_cases("omniglot", ("maml", "fomaml"), ONE_SHOT_FLAGS),
    *list_cases(
        "omniglot", ("mann", "sgdstore"), *ONLINE_FLAGS, variant="online", train_flags="--set family.online=50"
    ),
    *list_cases(
        "omniglot",
        ("imp", "protonet"),
        f"--shots 5,20,50 {EPISODES_1K}",
        variant="alphabets",
        train_flags=ALPHABET_FLAGS,
    ),
    *list_cases("omniglot-hard", ["protonet"], EPISODES_10K),
    *list_cases("omniglot-hard", ["hausdorff"], "--episodes 200 --set family.side=105"),
    *list_cases("cifar-fs", ["zero-shot"], f"--shots 0,1 {EPISODES_2K}", train_flags=ZERO_SHOT_FLAGS),
    *list_cases("sinusoid", (*GENERAL_LEARNERS, "ridge", "posterior", "nearest", "random"), EPISODES_10K),
    *list_cases("gp", ("transformer", "posterior", "random"), EPISODES_10K),
    *list_cases("bandit", (*GENERAL_LEARNERS, "optimal", "thompson", "random", "oracle"), EPISODES_20K),
    *list_cases("bandit", ["rl2"], LONG_BANDIT_FLAGS, variant="100 pulls", train_flags="--ways 5,10 --shots 100"),
    *list_cases("bandit", ("gittins", "thompson", "random", "oracle"), LONG_BANDIT_FLAGS, variant="100 pulls"),
    *list_cases("tabular-mdp", ("rl2", "transformer", "psrl", "random", "oracle"), EPISODES_20K),
    *list_cases("dark-room", ("rl2", "transformer", "random", "oracle"), EPISODES_2K),
    *list_cases("navigation", ["maml"], *UPDATE_FLAGS),
    *list_cases("navigation", ["maml"], *UPDATE_FLAGS, variant="plain step", train_flags=PLAIN_STEP_FLAGS),
    *list_cases("navigation", ("rl2", "random", "oracle"), EPISODES_1K),
    *list_ablation_cases("control", EPISODES_1K),
    *list_cases(
        "control",
        ["maml"],
        EPISODES_1K,
        variant="cart pole not adapting",
        train_flags=f"{NO_ADAPTATION_FLAGS['maml']} {CART_POLE_FLAGS}",
    ),
    *list_cases("control", ("random", "oracle"), EPISODES_1K),
    *list_ablation_cases("cheetah", EPISODES_200),
    *list_cases("cheetah", ["random"], EPISODES_200),
]


def run_command(command: str) -> str:
    """Run a `tasksuite` command, and return its standard output."""
    return subprocess.check_output([sys.executable, "-m", *shlex.split(command)], text=True)


def should_store_row(row: dict[str, Any]) -> bool:
    return "@" not in row["metric"] or row["metric"] in STAGE_METRICS.get(row["family"], ())


def measure_case(case: Case) -> dict[str, Any]:
    """Train the case's learner if it has parameters, evaluate it, and return the content of its result file."""
    result: dict[str, Any] = {"commands": [], "rows": []}
    model_arguments = f"{case.learner} --family {case.family}"
    if case.train_flags or list(ts.learner(case.learner, ts.family(case.family)).parameters()):
        run_directory = f"runs/{case.name}"
        command = f"tasksuite train {case.family} {case.learner} --out {run_directory} {case.train_flags}".strip()
        run_command(command)
        result["commands"].append(command)
        result["run"] = json.loads(Path(run_directory, "run.json").read_text())
        model_arguments = run_directory
    for flags in case.eval_flags:
        command = f"tasksuite eval {model_arguments} {flags} --json"
        result["commands"].append(command)
        result["rows"] += filter(should_store_row, json.loads(run_command(command)))
    capability = torch.backends.cpu.get_cpu_capability()
    result["machine"] = f"{platform.machine()}, {capability}, {torch.get_num_threads()} thread(s)"
    return result


def compute_gp_oracle_nll(episode_count: int) -> float:
    """Return the test NLL on `gp` of the exact posterior under each function's true length scale and amplitude."""
    family: Any = ts.family("gp")
    support, query, key = family.episodes("test", range(episode_count))
    support_x, support_y, query_x = (values[..., 0].double() for values in (support.x, support.y, query.x))
    kernels = family.sample_kernels("test", range(episode_count))
    prediction, _ = kernels.condition(support_x, support_y, support.mask, query_x)
    return float(-prediction.log_prob(key.y).mean())


def format_row(case: Case, row: dict[str, Any], training_time: str) -> str:
    learner_labels = [f"[{case.learner}]({case.name}.json)"]
    if case.variant:
        learner_labels.append(case.variant)
    if row.get("privileged"):
        learner_labels.append("ceiling")
    if row.get("partial"):
        learner_labels.append("partial data")
    update_count = row["family_options"].get("updates", 0)
    cells = [
        case.family,
        ", ".join(learner_labels),
        str(row["ways"] or ""),
        f"{update_count} x {row['shots']}" if update_count > 1 else str(row["shots"]),
        row["metric"],
        f"{format_significant(row['mean'], 4)} ± {format_significant(row['ci95_episodes'], 2)}",
        "" if row["ci95"] is None else format_significant(row["ci95"], 2),
        f"{row['episodes']:,}",
        training_time,
    ]
    return f"| {' | '.join(cells)} |"


def format_page() -> str:
    """Return the Markdown page that tabulates every stored result."""
    table = ["| Family | Learner | Ways | Shots | Metric | Test | `ci95` | Episodes | Training |", "|---" * 9 + "|"]
    for case in CASES:
        path = OUTPUT_DIRECTORY / f"{case.name}.json"
        if not path.exists():
            continue
        result = json.loads(path.read_text())
        training_time = f"{result['run']['seconds'] / 60:.1f} min" if "run" in result else "none"
        main_metric = "nll" if case.family == "gp" else result["rows"][0]["metric"]
        metrics = [main_metric, *STAGE_METRICS.get(case.family, ())]
        table += [format_row(case, row, training_time) for row in result["rows"] if row["metric"] in metrics]
    return (
        "# Results of the default recipes\n\n"
        "`python experiments/recipes.py` generates this page. Each learner's link holds its commands, every option\n"
        "and the machine. Each is one model from seed 0, with no transduction. ± is `ci95_episodes`, which holds the\n"
        "test classes or goals fixed. `ci95` also covers their sampling; it is empty where it was not recorded.\n"
        "Neither covers training seeds. Training times are on one thread of a two-core AMD EPYC (Zen 5 for\n"
        "rewards, and otherwise Zen 3), with other load on the machine.\n"
        "Shots of `2 x 20` are two updates of 20 rollouts each.\n\n" + "\n".join(table) + "\n\n"
        f"On the same `gp` episodes, an oracle that knows each function's length scale and amplitude has an `nll` of "
        f"{compute_gp_oracle_nll(10_000):.4f}.\nThe best possible expected return on the default `bandit` is 6.66.\n"
    )


def main(case_names: list[str]) -> None:
    cases = {case.name: case for case in CASES}
    unknown_names = set(case_names) - set(cases)
    if unknown_names:
        raise SystemExit(f"Unknown case: {', '.join(unknown_names)}. Choose from: {', '.join(cases)}.")
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    for name in case_names or cases:
        (OUTPUT_DIRECTORY / f"{name}.json").write_text(json.dumps(measure_case(cases[name]), indent=1) + "\n")
    (OUTPUT_DIRECTORY / "README.md").write_text(format_page(), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])
