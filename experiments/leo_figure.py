"""Plot LEO's predictions for an ambiguous support set, and its latent codes: `python experiments/leo_figure.py`."""

from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

import tasksuite as ts
from tasksuite.agents.gradient.leo import LEOSolution
from tasksuite.plotting.palette import ERROR_COLOR, PREDICTION_COLOR, SUPPORT_COLOR
from tasksuite.protocol.runner import embed_round

OUTPUT_PATH = Path(__file__).parents[1] / "docs/images/leo.png"
SAMPLE_COUNT = 60
TASK_COUNT = 300
# Few shots make ambiguous tasks common, and several samples per task let each sample commit to one mode.
OPTIONS = {
    "learner.samples": 8,
    "learner.kl": 0.05,
    "train.shots": "2,3,5",
    "train.tasks": 16,
    "train.validate_every": 3000,
}


def adapt_and_predict(learner: ts.Learner, episode: ts.Round) -> tuple[LEOSolution, Tensor]:
    """Return the adapted model of each task, and its point predictions, `task item`."""
    support, query, _ = embed_round(learner, episode)
    state = learner.observe(learner.init(torch.arange(len(query.x))), support)
    return state.adapted, learner.predict(state, query).point()[..., 0]


def is_linear(x: Tensor, y: Tensor) -> Tensor:
    """Return whether a line fits each row of `y` better than a sinusoid does."""

    def compute_residual(*basis_functions: Tensor) -> Tensor:
        design = torch.stack(basis_functions, -1).expand(*y.shape, 2)
        coefficients = torch.linalg.lstsq(design, y[..., None]).solution
        return (design @ coefficients - y[..., None]).square().mean((1, 2))

    return compute_residual(x, torch.ones_like(x)) < compute_residual(x.sin(), x.cos())


def plot_samples(axes: Axes, run: ts.Run) -> None:
    """Plot sampled predictions for five points that fit both a line and a sinusoid."""
    support_x = torch.linspace(-0.2, 2.2, 5)
    support_y = 2 * (support_x - 1).sin()
    query_x = torch.linspace(-5, 5, 200)
    # Each sample is a task with the same data and another seed. The query targets are unused.
    tensors = (values.expand(SAMPLE_COUNT, -1)[..., None] for values in (support_x, support_y, query_x, query_x))
    _, predictions = adapt_and_predict(run.with_options({"draws": True}).learner, ts.Round.labelled(*tensors))
    for prediction, is_line in zip(predictions, is_linear(query_x, predictions), strict=True):
        axes.plot(query_x, prediction, color=ERROR_COLOR if is_line else PREDICTION_COLOR, alpha=0.4, linewidth=1)
    axes.scatter(support_x, support_y, color=SUPPORT_COLOR, zorder=3)
    axes.set(title=f"{SAMPLE_COUNT} samples for the same five points", xlabel="x", ylabel="y", ylim=(-10, 10))


def plot_codes(initial_axes: Axes, adapted_axes: Axes, run: ts.Run) -> None:
    """Plot the codes of test tasks before and after adaptation, on the adapted codes' two principal components."""
    episode = run.family.episodes("test", range(TASK_COUNT))
    solution, _ = adapt_and_predict(run.learner, episode)
    adapted_codes = solution.codes[:, 0]
    centre = adapted_codes.mean(0)
    components = torch.linalg.svd(adapted_codes - centre, full_matrices=False).Vh[:2]
    line_mask = is_linear(episode.query.x[..., 0], episode.key.y[..., 0])
    panels = [
        (initial_axes, solution.initial_codes[:, 0], "Codes from the encoder"),
        (adapted_axes, adapted_codes, "Codes after adaptation"),
    ]
    for axes, codes, title in panels:
        for mask, colour, label in ((~line_mask, PREDICTION_COLOR, "sinusoids"), (line_mask, ERROR_COLOR, "lines")):
            axes.scatter(*components @ (codes[mask] - centre).T, s=8, color=colour, label=label)
        axes.set(title=title, xlabel="first component", ylabel="second component")
    adapted_axes.sharex(initial_axes)
    adapted_axes.sharey(initial_axes)
    adapted_axes.legend()


def main() -> None:
    run = ts.train("sine-line", "leo", "runs/leo-samples", steps=3000, options=OPTIONS)
    figure = Figure(figsize=(11, 3.6), dpi=130, layout="constrained")
    sample_axes, initial_axes, adapted_axes = figure.subplots(1, 3)
    with torch.no_grad():
        plot_samples(sample_axes, run)
        plot_codes(initial_axes, adapted_axes, run)
    figure.savefig(OUTPUT_PATH)


if __name__ == "__main__":
    main()
