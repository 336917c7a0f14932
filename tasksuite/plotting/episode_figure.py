"""`show`: resolves a family and a learner, plays one episode, and plots it according to its spaces."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any, cast

import torch
from matplotlib.figure import Figure, FigureBase
from torch import Tensor

from tasksuite.core import output_files, registry
from tasksuite.core.errors import UsageError
from tasksuite.core.option_usage import Usage, refuse_unused_options
from tasksuite.core.rng import Stream
from tasksuite.grids import Grids
from tasksuite.options import Sizes, group_options
from tasksuite.plotting import animation, grid_episodes, labelled_episodes, rollout_plots, sample_plots
from tasksuite.plotting.recording import record_trial
from tasksuite.protocol import (
    PROGRAM,
    Evidence,
    Family,
    Shown,
    concatenate_items,
    get_solved_episodes,
    get_true_distribution,
    is_online,
    paint_episode,
)
from tasksuite.protocol.learner_capabilities import get_unlabelled_weights
from tasksuite.protocol.runner import Transcript, embed_items, play
from tasksuite.runs import factory, records
from tasksuite.runs.candidates import Candidate, ModelSource, build_untrained_candidate, resolve_candidates, resolve_run
from tasksuite.runs.cells import build_single_cell
from tasksuite.runs.factory import AnyLearner
from tasksuite.runs.mixture import Mixture, build_mixture
from tasksuite.runs.records import CodePaths, Run
from tasksuite.runs.unused_options import inspect_mixture
from tasksuite.scoring.scorer import use_eval_mode
from tasksuite.spaces import is_generative

FIGURE_SUFFIXES = (".png", ".pdf", ".svg")
_ANIMATION_SUFFIX = ".gif"


def show(
    subject: Any,
    out: str | PathLike[str] | None = None,
    *,
    learner: ModelSource | None = None,
    split: str | None = None,
    index: int = 0,
    ways: Sizes | None = None,
    shots: Sizes | None = None,
    options: Mapping[str, Any] | None = None,
    code: CodePaths = (),
    on: FigureBase | None = None,
) -> FigureBase:
    """Plot one episode of a family, with a learner's predictions or rollouts if there is a learner.

    With a run or a learner, the episode is the one that `evaluate` scores at `index`. With neither, a random policy
    plays a family with rewards.

    Args:
        subject: Anything that `tasksuite.family` takes, or a run or its directory. A run plays its own family, or the
            first member of its mixture.
        out: A `.png`, `.pdf` or `.svg` file for the figure, or a `.gif` file for an animation of rollouts.
        learner: A run, or a learner that needs no training, to play the family `subject`.
        split: The episode's split. The default is the test split with a learner, and otherwise the first split.
        index: The episode's index within the split.
        ways: One number of ways, or None for the family's own.
        shots: One number of shots, or None for the family's own.
        options: Options with the keys `family.KEY` and `learner.KEY`, as for `evaluate`.
        code: Python files that a run may import, as for `load`.
        on: A Matplotlib figure or subfigure to draw on, instead of a new figure. It is not resized.

    Returns:
        The static figure, even if `out` is an animation.

    Raises:
        UsageError: If an argument is invalid, the learner needs training or does not support the family, or `out`
            would overwrite a file that `show` did not write.
    """
    is_animation = validate_suffix(out, (*FIGURE_SUFFIXES, _ANIMATION_SUFFIX)) == _ANIMATION_SUFFIX
    if out is not None:
        output_files.validate_output_file(Path(out), "show")
    if not 0 <= index < 2**63:
        raise UsageError(f"The episode's index must be from 0 to 2**63 - 1; got {index}.")
    if _is_run(subject):
        if learner is not None:
            raise UsageError("A run has its own learner. Leave out `learner`, or give a family instead of the run.")
        learner = subject
        subject = None
    has_learner = learner is not None
    if learner is None:
        candidate, split = _resolve_family(subject, split, ways, shots, options)
    else:
        candidate, split = _resolve_learner(learner, subject, split, ways, shots, options, code)
    family = candidate.family
    family_name = registry.get_display_name(factory.get_family_name(family))
    has_rewards = family.spec.feedback == "rewards"
    if is_animation and not has_rewards:
        raise UsageError(f"An animation shows rollouts, and {family_name} has labels. Save it as .png, .pdf or .svg.")
    family.validate_split(split)
    factory.validate_ways(candidate.learner, family)

    title = f"{family_name}, {split} episode {index}"
    if has_learner or has_rewards:
        ceiling_label = " [ceiling]" if candidate.learner.privileged else ""
        title = f"{candidate.name}{ceiling_label} on {title}"
    seeds = Stream.of("evaluation", torch.tensor([index])).keys
    figure = on or Figure(figsize=(6.4, 4.4), dpi=130, layout="constrained")
    with _use_cpu(candidate.learner), use_eval_mode(candidate.learner):
        if has_rewards:
            recording = record_trial(candidate.learner, family, split, index, seeds, captures_frames=is_animation)
            figure_size = rollout_plots.plot_rollouts(figure, recording, shows_adaptation=has_learner)
        else:
            figure_size = _plot_supervised_episode(figure, candidate, split, index, seeds, has_learner)
    if figure_size is not None and figure is not on:
        cast(Figure, figure).set_size_inches(figure_size)
    figure.suptitle(title, parse_math=False)

    if out is None:
        return figure
    if is_animation:
        gif = animation.render_gif(recording, title, shows_adaptation=has_learner)
        output_files.write_output_file(Path(out), gif, "show")
    else:
        save_figure(figure, Path(out), "show")
    return figure


def validate_suffix(out: str | PathLike[str] | None, suffixes: tuple[str, ...]) -> str | None:
    """Return the lower-case suffix of the path `out`, or None if `out` is None.

    Raises:
        UsageError: If the suffix is not in `suffixes`, where an empty string allows a path without one.
    """
    if out is None:
        return None
    suffix = Path(out).suffix.lower()
    if suffix not in suffixes:
        raise UsageError(f"The output path {out} must end in one of {', '.join(filter(None, suffixes))}.")
    return suffix


def save_figure(figure: FigureBase, path: Path, command: str) -> None:
    """Save the root figure of `figure` as an output of `command`, in the format of the suffix of `path`."""
    root_figure = figure.get_figure(root=True)
    assert root_figure is not None
    buffer = BytesIO()
    root_figure.savefig(buffer, format=path.suffix.lower()[1:])
    output_files.write_output_file(path, buffer.getvalue(), command)


def _is_run(subject: Any) -> bool:
    if isinstance(subject, str | PathLike):
        return Path(subject, records.RECORD_FILE).is_file()
    return isinstance(subject, Run)


def _resolve_family(
    family: Any, split: str | None, ways: Sizes | None, shots: Sizes | None, options: Mapping[str, Any] | None
) -> tuple[Candidate, str]:
    """Pair the `random` learner with `family` at one (ways, shots) size. Return that candidate and the split."""
    cell = build_single_cell(family, ways, shots, options)
    split = split or cell.splits[0]
    usage = Usage(is_training=split == "train", judges_samples=False)
    refuse_unused_options(inspect_mixture(Mixture.from_families(cell), group_options(options)["family"], usage))
    return build_untrained_candidate("random", cell, {}), split


def _resolve_learner(
    learner: ModelSource,
    family: Any,
    split: str | None,
    ways: Sizes | None,
    shots: Sizes | None,
    options: Mapping[str, Any] | None,
    code: CodePaths,
) -> tuple[Candidate, str]:
    """Pair a run or an untrained learner with `family` at one (ways, shots) size. Return that candidate and the split.

    If `family` is None, the run's training family is used.
    """
    option_groups = group_options(options)
    if option_groups["train"]:
        raise UsageError(f"train.{next(iter(option_groups['train']))} has no effect on a figure. Leave it out.")
    run = resolve_run(learner, family, option_groups, code)
    if run is None:
        cell = build_single_cell(factory.family(family, **option_groups["family"]), ways, shots, None)
        split = split or _get_evaluation_split(cell)
        return resolve_candidates(learner, cell, split, option_groups, code)[0], split
    if not split:
        mixture = run.mixture if family is None else build_mixture(family)
        split = _get_evaluation_split(mixture.members[0])
    # `resolve_run` has already applied the learner's options.
    candidate = resolve_candidates(run, family, split, {**option_groups, "learner": {}}, code)[0]
    return candidate._replace(family=build_single_cell(candidate.family, ways, shots, None)), split


def _get_evaluation_split(family: Family) -> str:
    return "test" if "test" in family.splits else family.splits[-1]


@contextmanager
def _use_cpu(learner: AnyLearner) -> Iterator[None]:
    """Move `learner` to the CPU, which suffices for one episode, and afterwards back to the caller's device."""
    original_device = next(learner.parameters(), torch.empty(0)).device
    try:
        learner.cpu()
        yield
    finally:
        learner.to(original_device)


def _plot_supervised_episode(
    figure: FigureBase, candidate: Candidate, split: str, index: int, seeds: Tensor, shows_predictions: bool
) -> tuple[float, float] | None:
    """Play and plot an episode with labels. Return the figure size that it needs in inches, or None for the default."""
    family = candidate.family
    spec = family.spec
    transcript = play(candidate.learner, family.episodes(split, [index]), seeds)
    if not is_online(family):
        prediction = transcript.predictions[0] if shows_predictions else None
        if paint_episode(family, figure, Shown(transcript.rounds[0], prediction, split, index)):
            return None
    if spec.inputs == spec.targets == Grids():
        program = get_solved_episodes(family, split, [index])[1][0] if spec.secret == PROGRAM else None
        last_round = _merge_into_last_round(transcript)
        grid_episodes.plot_grid_episode(figure.subplots(), last_round, spec.prior, program, shows_predictions)
        return grid_episodes.FIGURE_SIZE
    if is_generative(spec.inputs, spec.feedback):
        true_distribution = get_true_distribution(family, split, [index])
        sample_plots.plot_generation_episode(figure, family, transcript, true_distribution, shows_predictions)
        return None
    class_names, class_memberships = labelled_episodes.identify_classes(family, split, index)
    unlabelled_weights = _compute_unlabelled_weights(candidate.learner, transcript.rounds[0].support, seeds)
    context = labelled_episodes.PlotContext(spec, class_names, shows_predictions, class_memberships, unlabelled_weights)
    return labelled_episodes.plot_labelled_episode(figure.subplots(), transcript, context, is_online(family))


def _merge_into_last_round(transcript: Transcript) -> Transcript:
    """Return a transcript of the last round alone, whose support holds the evidence of all rounds."""
    support = concatenate_items([round_.support for round_ in transcript.rounds])
    last_round = transcript.rounds[-1]._replace(support=support)
    return transcript._replace(rounds=[last_round], predictions=transcript.predictions[-1:])


def _compute_unlabelled_weights(learner: AnyLearner, support: Evidence, seeds: Tensor) -> Tensor | None:
    """Return the weight that `learner` gives each unlabelled item in each way, or None if it uses no such items."""
    if not (learner.takes_unlabelled and support.unlabelled.any()):
        return None
    state = learner.observe(learner.init(seeds), support.with_inputs(partial(embed_items, learner)))
    return get_unlabelled_weights(learner, state)
