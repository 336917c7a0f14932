"""A demo that briefly trains one learner on images, regression and rewards. It needs no download."""

import sys
from pathlib import Path

from matplotlib.figure import Figure

import tasksuite as ts

# Family name -> (reference learner, options that shorten the recipe).
DEMOS = {
    "glyphs": ("nearest", {"train.steps": 120, "train.pool": 40, "train.tasks": 6}),
    "sinusoid": ("posterior", {"train.steps": 500, "learner.layers": 3}),
    "bandit": ("thompson", {"train.steps": 150, "train.tasks": 384}),
}


def main(figure_path: Path) -> None:
    """Train and evaluate each demo, print the results, and save one test episode of each to `figure_path`."""
    results = ts.Results()
    figure = Figure(figsize=(14, 4.2), layout="constrained")
    panels = figure.subfigures(1, len(DEMOS))
    for (family, (reference, options)), panel in zip(DEMOS.items(), panels, strict=True):
        print(f"Training transformer on {family}", file=sys.stderr)
        run = ts.train(family, "transformer", options={**options, "train.val_episodes": 100})
        for learner in (run, reference, "random"):
            results += ts.evaluate(learner, family, episodes=500)
        ts.show(run, split="test", on=panel)
    figure_path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(figure_path, dpi=110)
    print(results.only("accuracy", "mse", "return"))
    print(f"\nThese are demo runs, far shorter than the recipes. The figure is {figure_path}.")


if __name__ == "__main__":
    main(Path("runs/quickstart.png"))
