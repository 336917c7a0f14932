"""Measure the applied families and active episodes: `python experiments/applied.py [PART ...]`.

Each part's results are written to `results/applied/PART.json`, and `results/applied/README.md` tabulates all of them.
The clothing photos must be at `$TASKSUITE_DATA/segmentation/ccp-fewshot.zip`.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

import tasksuite as ts
from tasksuite import data
from tasksuite.scoring.results import format_significant
from tasksuite.scoring.statistics import compute_ci95

OUTPUT_DIRECTORY = Path(__file__).with_name("results") / "applied"
POINT_COUNTS = (1, 2, 3, 5, 10, 20, None)  # None gives the full mask.
FOLDS = (0, 2, 3, 4)  # The recipes were tuned on fold 0's validation split, which is the test split of fold 1.
UNTRAINED_LEARNERS = ("logistic", "random")
PAGE_HEADER = """# Results of the applied families

`python experiments/applied.py` generates this page. Results are on test splits with seed 0, under the default recipes
unless a row says otherwise. Intervals are 95%. Unless a section says otherwise they are `ci95_episodes`, which holds
the test classes or question fixed, and Count is the number of episodes.
Training times are from one run, on one thread of a two-core AMD EPYC (Zen 3) with other load on the machine."""

Options = dict[str, Any]
Result = dict[str, Any]


class Candidate(NamedTuple):
    """A learner with its options for training and for evaluation."""

    learner: str
    train_options: Options
    test_options: Options


class Part(NamedTuple):
    """One section of the results page."""

    measure: Callable[[], Iterator[Result]]
    metric: str
    caption: str


def train_run(family: str, learner: str, run_name: str, options: Options) -> ts.Run:
    return ts.train(family, learner, f"runs/applied/{run_name}", options=options)


def create_result(
    name: str, scores: np.ndarray, model: object = None, interval_key: str = "ci95_episodes", **fields: Any
) -> Result:
    """Summarise `scores`, with the training time if `model` is a run."""
    result = {"name": name, "mean": float(scores.mean()), interval_key: compute_ci95(scores), "count": len(scores)}
    if isinstance(model, ts.Run):
        result["seconds"] = model.record.seconds
    return result | fields


def evaluate_model(name: str, model: Any, family: Any = None, episodes: int = 1000, **family_options: Any) -> Result:
    options = {f"family.{key}": value for key, value in family_options.items()}
    scores = ts.evaluate(model, family, episodes=episodes, options=options).scores[0]
    return create_result(name, scores, model, **family_options)


def measure_point_curve(name: str, run: ts.Run) -> Iterator[Result]:
    """Evaluate a segmentation run at each number of annotated points."""
    for point_count in POINT_COUNTS:
        yield evaluate_model(name, run, points=point_count) | {"curve": True}


def measure_scenes() -> Iterator[Result]:
    run = train_run("segmentation", "guided", "scenes", {})
    yield evaluate_model("`guided`", run)
    for character_count in (8, 16):
        yield evaluate_model(f"The same run, with {character_count} characters", run, characters=character_count)
    redrawn_run = train_run("segmentation", "guided", "redrawn", {"family.same_drawing": False, "train.steps": 600})
    yield evaluate_model("`guided` with `same_drawing=false`, 600 steps", redrawn_run)
    unet_run = train_run("segmentation", "guided", "unet", {"learner.backbone": "unet", "train.steps": 1500})
    yield evaluate_model("`guided` with `backbone=unet`, 1,500 steps", unet_run)
    yield evaluate_model("`foreground`", "foreground", "segmentation")
    yield from measure_point_curve("scenes, regions", run)
    yield from measure_point_curve("scenes, unet", unet_run)


def measure_clothing() -> Iterator[Result]:
    data_options = {"family.data": (data.get_data_root() or Path()) / "segmentation/ccp-fewshot.zip"}
    dinov2_options = data_options | {"family.side": 224, "learner.backbone": "hf:facebook/dinov2-small"}
    dinov2_run = train_run("segmentation", "guided", "dinov2", dinov2_options)
    curve = list(measure_point_curve("clothing, DINOv2-small", dinov2_run))
    yield curve[POINT_COUNTS.index(5)] | {"name": "`guided` on DINOv2-small's patches, `side=224`", "curve": False}
    yield evaluate_model("`guided` from scratch", train_run("segmentation", "guided", "photos", data_options))
    yield evaluate_model("`foreground`", "foreground", dinov2_run.family)
    yield from curve


def compute_task_means(model: Any, family: Any, episodes: int, options: Options) -> np.ndarray:
    """Return the mean score of each task of the test split, over the episodes that sample it."""
    scores = ts.evaluate(model, family, episodes=episodes, options=options).scores[0]
    first_query_items = family.sample_indexed_episodes("test", range(episodes)).query.x[:, 0]
    task_indices = family.pool("test").get_class_indices(first_query_items).numpy()
    return np.array([scores[task_indices == task_index].mean() for task_index in np.unique(task_indices)])


def cross_validate(family_name: str, candidates: dict[str, Candidate], episodes: int) -> Iterator[Result]:
    """Score each candidate on the test tasks of `FOLDS`, with its paired difference from the last candidate."""
    task_means: dict[str, np.ndarray] = {}
    models: dict[str, Any] = {}
    for name, (learner, train_options, test_options) in candidates.items():
        fold_means = []
        for fold in FOLDS:
            models[name] = learner
            if learner not in UNTRAINED_LEARNERS:
                run_name = "-".join([family_name, learner, *map(str, train_options.values()), str(fold)])
                models[name] = train_run(family_name, learner, run_name, train_options | {"family.fold": fold})
            family = ts.family(family_name, fold=fold)
            fold_means.append(compute_task_means(models[name], family, episodes, test_options))
        task_means[name] = np.concatenate(fold_means)

    baseline_means = task_means[list(candidates)[-1]]
    for name, means in task_means.items():
        result = create_result(name, means, models[name], "ci95")
        differences = means - baseline_means
        if differences.any():
            result |= {"gap": float(differences.mean()), "gap_ci95": compute_ci95(differences)}
        yield result


def measure_cold_start() -> Iterator[Result]:
    logistic_options = {"learner.backbone": "identity", "learner.penalty": 10}
    candidates = {
        "`maml`": Candidate("maml", {}, {}),
        "`cnp`, weights set by the history": Candidate("cnp", {}, {}),
        "`cnp`, biases set by the history": Candidate("cnp", {"learner.sets": "biases", "learner.width": 32}, {}),
        "`protonet`": Candidate("protonet", {}, {}),
        "`logistic` on the history, `backbone=identity`, `penalty=10`": Candidate("logistic", {}, logistic_options),
        "`unconditional`, which ignores the user": Candidate("unconditional", {}, {}),
    }
    return cross_validate("cold-start", candidates, episodes=1500)


def measure_melody() -> Iterator[Result]:
    candidates = {
        "`cnp`": Candidate("cnp", {}, {}),
        "The same run with no support": Candidate("cnp", {}, {"family.shots": 0}),
        "`transformer`": Candidate("transformer", {}, {}),
        "That run with no support": Candidate("transformer", {}, {"family.shots": 0}),
        "`random`": Candidate("random", {}, {}),
        "`unconditional`, trained with none": Candidate("unconditional", {}, {}),
    }
    return cross_validate("melody", candidates, episodes=500)


def measure_code_feedback() -> Iterator[Result]:
    protonet_variants: dict[str, Options] = {"`protonet`": {}, "`protonet` with `drills=0`": {"family.drills": 0}}
    count_options = {"learner.backbone": "counts", "learner.penalty": 1}
    scratch_options = {"learner.backbone": "code", "learner.inner_steps": 20, "learner.inner_lr": 0.02}
    baselines: dict[str, tuple[str, Options, int]] = {  # name -> (learner, options, episode count)
        "`nearest`, on token counts": ("nearest", {}, 500),
        "`logistic` on token counts, `penalty=1`": ("logistic", count_options, 500),
        "`logistic` on `ngrams`": ("logistic", {"learner.backbone": "ngrams"}, 500),
        "`scratch`: the same transformer, trained on the shots": ("scratch", scratch_options, 30),
    }
    for fold in range(5):
        family = ts.family("code-feedback", fold=fold)
        column = f"Question {fold + 1}"
        for variant_index, (name, options) in enumerate(protonet_variants.items()):
            run_name = f"code-{fold}-{variant_index}"
            run = train_run("code-feedback", "protonet", run_name, options | {"family.fold": fold})
            yield evaluate_model(name, run, episodes=500) | {"column": column}
        for name, (learner, options, episodes) in baselines.items():
            scores = ts.evaluate(learner, family, episodes=episodes, options=options).scores[0]
            yield create_result(name, scores, column=column)


def measure_active() -> Iterator[Result]:
    run = train_run("omniglot-active", "active-protonet", "active", {})
    yield evaluate_model("The learned policy", run, episodes=4000, pick="auto")
    for heuristic in ("diverse", "uncertain", "random"):
        yield evaluate_model(f"`pick={heuristic}`", run, episodes=4000, pick=heuristic)
    yield evaluate_model("Given one label of each class", run, episodes=4000, active=0)


PARTS = {
    "scenes": Part(
        measure_scenes, "iou", "Cluttered Omniglot: one support scene with 5 + 5 points, and unseen alphabets."
    ),
    "clothing": Part(
        measure_clothing,
        "iou",
        "Unseen classes of Clothing Co-Parsing (Yang, Luo and Lin 2014), cropped: one photo with 5 + 5 points.",
    ),
    "cold-start": Part(
        measure_cold_start, "auroc", "Users of MovieLens (GroupLens) in folds 0, 2, 3 and 4. Intervals are over users."
    ),
    "code-feedback": Part(
        measure_code_feedback, "auroc", "Refactory (Hu et al. 2019) at 10 shots. The recipe was tuned on question 2."
    ),
    "melody": Part(
        measure_melody,
        "nll",
        "Collections of music21's corpus in folds 0, 2, 3 and 4, at 4 shots. Intervals are over collections.",
    ),
    "active": Part(
        measure_active,
        "accuracy",
        "Omniglot, 5 ways and 5 labels selected among 25 items. Every row uses the same classifier.",
    ),
}


def get_interval(result: Result) -> float:
    return result["ci95"] if "ci95" in result else result["ci95_episodes"]


def group_by_name(results: Iterable[Result]) -> dict[str, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[result["name"]].append(result)
    return groups


def format_estimate(mean: float, half_width: float) -> str:
    return f"{format_significant(mean, 4 if abs(mean) > 1 else 3)} ± {format_significant(half_width, 2)}"


def format_cells(results: list[Result], metric: str) -> dict[str, str]:
    """Return the cells of one table row by column title. `results` holds one result per score column."""
    cells = {}
    for result in results:
        cells[result.get("column", f"`{metric}`")] = format_estimate(result["mean"], get_interval(result))
        if "gap" in result:
            cells["Difference from the last row"] = format_estimate(result["gap"], result["gap_ci95"])
    if len(results) > 1:
        cells["Mean"] = format_significant(float(np.mean([result["mean"] for result in results])), 3)
    cells["Count"] = f"{results[0]['count']:,}"
    cells["Training"] = f"{results[0]['seconds']:.0f} s" if "seconds" in results[0] else "none"
    return cells


def format_table(results: list[Result], metric: str) -> str:
    groups = group_by_name(result for result in results if not result.get("curve"))
    cells_by_name = {name: format_cells(group, metric) for name, group in groups.items()}
    columns = list(next(iter(cells_by_name.values())))
    rows = [["", *columns], ["---"] * (1 + len(columns))]
    rows += [[name, *(cells.get(column, "") for column in columns)] for name, cells in cells_by_name.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot_point_curves(results: Iterable[Result]) -> Figure:
    figure = Figure(figsize=(5.5, 3.2), dpi=130, layout="constrained")
    axes = figure.subplots()
    for name, curve in group_by_name(results).items():
        means = [result["mean"] for result in curve]
        axes.errorbar(range(len(curve)), means, [get_interval(result) for result in curve], marker="o", label=name)
    axes.set_xticks(range(len(POINT_COUNTS)), [str(count or "mask") for count in POINT_COUNTS])
    axes.set(xlabel="foreground points (and as many background points)", ylabel="iou", ylim=(0, 1))
    axes.legend(frameon=False, fontsize="small")
    return figure


def write_page() -> None:
    """Write the results page and its figure from the stored results of every part."""
    sections = [PAGE_HEADER]
    curve_results = []
    for name, part in PARTS.items():
        path = OUTPUT_DIRECTORY / f"{name}.json"
        if path.exists():
            results = json.loads(path.read_text())
            sections.append(f"## {name}\n\n{part.caption}\n\n{format_table(results, part.metric)}")
            curve_results += [result for result in results if result.get("curve")]
    plot_point_curves(curve_results).savefig(OUTPUT_DIRECTORY / "points.png")
    sections.append("## Points\n\nEach run was trained with 5.\n\n![iou against the number of points](points.png)")
    (OUTPUT_DIRECTORY / "README.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def main(part_names: list[str]) -> None:
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    for name in part_names or PARTS:
        results = list(PARTS[name].measure())
        (OUTPUT_DIRECTORY / f"{name}.json").write_text(json.dumps(results, indent=1) + "\n")
    write_page()


if __name__ == "__main__":
    main(sys.argv[1:])
