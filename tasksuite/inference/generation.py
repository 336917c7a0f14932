"""`generate`: samples new examples that resemble a user's, from a run of a generative family."""

import logging
from collections import Counter
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from tasksuite.core import output_files
from tasksuite.core.errors import UsageError
from tasksuite.core.progress import open_progress_bar
from tasksuite.core.rng import Stream
from tasksuite.families.user_data.data_source import read_examples
from tasksuite.families.user_data.examples import Examples, InheritedRoles
from tasksuite.families.user_data.family import get_input_metadata
from tasksuite.families.user_data.preprocessors import (
    Preprocessor,
    complete_preprocessor,
    create_preprocessor_for_space,
)
from tasksuite.inference.support_set import group_indices
from tasksuite.options import group_options, replace_options
from tasksuite.plotting import episode_figure, sample_plots
from tasksuite.protocol import (
    Family,
    Learner,
    ReadsFiles,
    WritesFiles,
    create_generation_round,
    get_capability,
    has_light_strokes,
)
from tasksuite.protocol.runner import play
from tasksuite.readers.cell_parser import is_number
from tasksuite.runs import candidates, factory, models
from tasksuite.runs.fingerprints import collect_rounds
from tasksuite.runs.records import CodePaths, Run
from tasksuite.sampling.pools import to_float
from tasksuite.scoring.scorer import use_eval_mode
from tasksuite.spaces import is_generative
from tasksuite.wrappers.generation import GenerationWrapper

logger = logging.getLogger(__name__)

MAX_SAMPLE_COUNT = 1000
MAX_TRIES = 256
MAX_CLASS_COUNT = 100
MAX_CLASS_SIZE = 1000
_SAMPLING_BATCH_SIZE = 128  # candidates
_SCORING_BATCH_SIZE = 4  # candidates
_MAX_SCORED_SUPPORT_SIZE = 8  # A candidate is scored on at most this many support examples.
_ROLE_OPTIONS = {"label", "file", "ignore", "tab"}


class GeneratedExamples(NamedTuple):
    """The examples of one class, each of shape `item ...`. Images have values from 0 to 1."""

    given: Tensor
    """The user's examples, after the run's preprocessing."""
    new: Tensor
    """The generated examples."""


def _validate_arguments(count: int, tries: int, seed: int, family_options: Mapping[str, Any]) -> None:
    unused_keys = family_options.keys() - _ROLE_OPTIONS
    if unused_keys:
        raise UsageError(f"family.{min(unused_keys)} has no effect here. The support is read as in training.")
    if not 1 <= count <= MAX_SAMPLE_COUNT:
        raise UsageError(f"count must be from 1 to {MAX_SAMPLE_COUNT:,}; got {count}.")
    if not 1 <= tries <= MAX_TRIES:
        raise UsageError(f"tries must be from 1 to {MAX_TRIES:,}; got {tries}.")
    if not 0 <= seed < 2**63:
        raise UsageError(f"seed must be from 0 to 2**63 - 1; got {seed}.")


def _find_generative_family(run: Run) -> Family | None:
    families = run.mixture.members
    return next((family for family in families if is_generative(family.spec.inputs, family.spec.feedback)), None)


def _read_support(support: Any, family: Family, roles: InheritedRoles) -> Examples:
    reader = get_capability(family, ReadsFiles)
    if reader is None:
        return read_examples(support, {}, roles, "label" if isinstance(support, Mapping) else None)
    examples = Examples.from_given(support, reader.read(support, answered=True))
    examples.labels = examples.tasks
    return examples


def _validate_output_path(path: Path, examples: Examples) -> None:
    if examples.kind == "files" and path.resolve() in (Path(str(file)).resolve() for file in examples.inputs):
        raise UsageError(f"{path} is one of the given images. Save the figure under another name.")
    if path.suffix:
        output_files.validate_output_file(path, "generate")
    else:
        output_files.validate_empty_directory(path)


def _group_by_class(examples: Examples) -> dict[str, list[int]]:
    """Return the indices of each class's examples. Without labels, each directory of images is one class."""
    if examples.labels is not None:
        class_names = list(examples.labels)
    elif examples.kind == "files":
        class_names = [file.name.rpartition("/")[0] for file in examples.inputs]
    else:
        class_names = [""] * len(examples)
    rows_by_class = group_indices(class_names)
    if len(rows_by_class) > MAX_CLASS_COUNT or max(map(len, rows_by_class.values())) > MAX_CLASS_SIZE:
        raise UsageError(
            f"{examples.source} is too large: give up to {MAX_CLASS_COUNT} classes of {MAX_CLASS_SIZE:,} examples."
        )
    return rows_by_class


def _preprocess_examples(examples: Examples, preprocessor: Preprocessor) -> Tensor:
    preprocessor = complete_preprocessor(preprocessor, examples, np.arange(len(examples)))
    return to_float(preprocessor.create_items(examples).index_select(0, torch.arange(len(examples))))


def _validate_points(points: Tensor, examples: Examples, family: Family) -> None:
    """Reject a table whose header is missing, and points far outside the range of the training data."""
    column_names = list(examples.columns)
    has_default_names = column_names == list(map(str, range(len(column_names))))
    if not has_default_names and all(map(is_number, column_names)):
        raise UsageError(f"The first row of {examples.source} holds numbers. Put a row of column names above it.")
    training_magnitude = float(collect_rounds(family, family.splits[0], range(100))[0].key.y.abs().max())
    magnitude = float(points.abs().max())
    if magnitude > 2 * training_magnitude:
        raise UsageError(
            f"{examples.source} reaches {magnitude:.3g}, but this run was trained on values up to about "
            f"{training_magnitude:.2g}. Scale it to that range."
        )


def _convert_to_targets(examples: Examples, family: Family) -> Tensor:
    """Return the examples as elements of the family's target space."""
    if examples.given and examples.given.y is not None:
        return examples.given.y
    generation = get_capability(family, GenerationWrapper)
    if generation is not None:
        images = _preprocess_examples(examples, get_input_metadata(family).inputs)
        return generation.convert_to_targets(images.clamp(0, 1))
    points = _preprocess_examples(examples, create_preprocessor_for_space(family.spec.targets, False))
    _validate_points(points, examples, family)
    return points


def _score_candidates(learner: Learner[Any], support: Tensor, samples: Tensor, seeds: Tensor) -> Tensor:
    """Return log p(support | sample), which by Bayes' rule ranks the samples by p(sample | support) / p(sample)."""
    scored_support = support[:_MAX_SCORED_SUPPORT_SIZE]
    queries = scored_support.expand(len(samples), *scored_support.shape)
    prediction = play(learner, create_generation_round(samples[:, None], queries), seeds).predictions[0]
    return prediction.log_prob(queries).sum(1)


def _sample_best_candidates(learner: Learner[Any], support: Tensor, seeds: Tensor) -> Tensor:
    """Sample one candidate for each of `seeds`, of shape `sample try`, and return each sample's best candidate.

    The best is the one from which `learner` gives `support` the highest likelihood.
    """
    sample_count, tries = seeds.shape
    # Each sample is a separate task, so that a learner with a latent context draws it anew.
    supports = support.expand(sample_count, *support.shape)
    placeholder_queries = support[0].expand(sample_count, tries, *support.shape[1:])
    prediction = play(learner, create_generation_round(supports, placeholder_queries), seeds[:, 0]).predictions[0]
    samples = prediction.sample(Stream(seeds))
    if tries == 1:
        return samples[:, 0]
    sample_batches = samples.flatten(0, 1).split(_SCORING_BATCH_SIZE)
    seed_batches = seeds.flatten().split(_SCORING_BATCH_SIZE)
    scores = torch.cat(
        [_score_candidates(learner, support, *batch) for batch in zip(sample_batches, seed_batches, strict=True)]
    )
    return samples[torch.arange(sample_count), scores.view_as(seeds).argmax(1)]


def _write_examples(writer: WritesFiles, examples_by_class: Mapping[str, GeneratedExamples], path: Path) -> None:
    """Write all new examples to the file `path`, or one file for each to the directory `path`."""
    if path.suffix:
        all_examples = torch.cat([examples.new for examples in examples_by_class.values()])
        output_files.write_output_file(path, writer.written(all_examples), "generate")
        return
    # Classes such as `a/waltz` and `b/Waltz` share a directory, so the numbering continues across them.
    file_counts = Counter[str]()
    for class_name, examples in examples_by_class.items():
        directory_name = Path(class_name).name
        for example in examples.new.split(1):
            file_counts[directory_name.casefold()] += 1
            file_path = path / directory_name / f"{file_counts[directory_name.casefold()]}{writer.suffix}"
            output_files.write_output_file(file_path, writer.written(example), "generate")


def _save_figure(family: Family, examples_by_class: Mapping[str, GeneratedExamples], path: Path) -> None:
    figure = Figure(figsize=(6.4, 4.4), dpi=130, layout="constrained")
    sample_plots.plot_generated_samples(figure, examples_by_class, has_light_strokes(family))
    episode_figure.save_figure(figure, path, "generate")


def generate(
    run: Run | str | PathLike[str],
    support: Any,
    out: str | PathLike[str] | None = None,
    *,
    count: int = 8,
    tries: int = 1,
    seed: int = 0,
    options: Mapping[str, Any] | None = None,
    code: CodePaths = (),
) -> dict[str, GeneratedExamples]:
    """Sample new examples of each class of `support`.

    Args:
        run: A run that was trained on a generative family, or its directory.
        support: A directory of images of one class, a directory of such directories, one image, a list of images, or
            a dict of such lists. For points, a table or an array. A family that defines `read` takes its own files.
        out: The path of a figure that shows the support and the new examples. For a family that writes its own files,
            a new such file, or a new directory for one file per example. None writes nothing.
        count: The number of new examples of each class.
        tries: The number of candidates for each new example. The one from which the learner best predicts the support
            is kept.
        seed: The random seed.
        options: `learner.KEY`, `train.device`, and for a table the `family.KEY` options that assign column roles.
        code: The Python files that loading the run may execute.

    Returns:
        By class name, a named tuple of the support `given` and the samples `new`, each of shape `item ...`.

    Raises:
        UsageError: If the run is not generative, an argument is out of range, `support` cannot be read, or `out`
            cannot be written.
    """
    groups = group_options(options)
    _validate_arguments(count, tries, seed, groups["family"])
    device = factory.resolve_device(candidates.get_device_option(groups))
    loaded_run = candidates.resolve_run(run, None, groups, code)
    family = None if loaded_run is None else _find_generative_family(loaded_run)
    if loaded_run is None or family is None:
        raise UsageError(
            f"{run} is not a run that generates. Train one on omniglot-generation, or with family.generate=true."
        )
    roles = replace_options(InheritedRoles(), groups["family"], "family")
    learner = models.get_learner(loaded_run.learner, family)
    writer = get_capability(family, WritesFiles)
    episode_figure.validate_suffix(out, episode_figure.FIGURE_SUFFIXES if writer is None else (writer.suffix, ""))
    examples = _read_support(support, family, roles)
    if out is not None:
        _validate_output_path(Path(out), examples)
    for warning in examples.warnings:
        logger.warning("%s", warning)
    rows_by_class = _group_by_class(examples)
    targets = _convert_to_targets(examples, family)

    generation = get_capability(family, GenerationWrapper)
    examples_by_class = {}
    candidate_count = len(rows_by_class) * count * tries
    with use_eval_mode(learner.to(device)), open_progress_bar("Sampling", candidate_count) as progress_bar:
        for class_name, rows in rows_by_class.items():
            seeds = Stream.of(f"generate {class_name}", seed).each(count).each(tries).keys
            sample_batches = []
            for batch_seeds in seeds.split(max(1, _SAMPLING_BATCH_SIZE // tries)):
                samples = _sample_best_candidates(learner, targets[rows].to(device), batch_seeds.to(device))
                sample_batches.append(samples.cpu())
                progress_bar.advance(batch_seeds.numel())
            class_examples = GeneratedExamples(targets[rows], torch.cat(sample_batches))
            if generation is not None:
                class_examples = GeneratedExamples(*map(generation.pixels.dequantize, class_examples))
            examples_by_class[class_name] = class_examples

    if out is not None and writer is not None:
        _write_examples(writer, examples_by_class, Path(out))
    elif out is not None:
        _save_figure(family, examples_by_class, Path(out))
    return examples_by_class
