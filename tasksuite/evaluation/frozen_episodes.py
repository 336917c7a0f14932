"""Export of evaluation episodes to a NumPy file, so that other code can be scored on exactly the same ones."""

import json
from collections.abc import Mapping
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tasksuite.core import output_files
from tasksuite.core.errors import UsageError
from tasksuite.core.option_usage import Usage, refuse_unused_options
from tasksuite.core.versions import get_library_version
from tasksuite.options import Sizes, group_options
from tasksuite.protocol import Family, Round
from tasksuite.runs import factory
from tasksuite.runs.cells import build_single_cell, validate_episode_count
from tasksuite.runs.fingerprints import compute_fingerprint
from tasksuite.runs.mixture import Mixture
from tasksuite.runs.records import serialize_options
from tasksuite.runs.unused_options import inspect_mixture
from tasksuite.sampling.plan import get_sampling_plan
from tasksuite.spaces import Scaled
from tasksuite.wrappers.chain import get_family_options

FORMAT = 1
_MAX_VALUE_COUNT = 2**29  # 2 GiB of float32
_OVERHEAD_PER_ITEM = 3  # An item's index and mask take about as much space as this many values.


def freeze(
    family: Any,
    out: str | PathLike[str],
    *,
    split: str = "test",
    ways: Sizes | None = None,
    shots: Sizes | None = None,
    episodes: int = 1000,
    options: Mapping[str, Any] | None = None,
) -> None:
    """Write the episodes that `evaluate` would score to a NumPy `.npz` file, which holds no pickle.

    Args:
        family: Anything that `tasksuite.family` takes.
        out: The path of the file, which must end in `.npz`.
        split: The split to sample episodes from.
        ways: One number of ways. The default is the family's.
        shots: One number of shots. The default is the family's.
        episodes: The number of episodes.
        options: Options with the keys `family.KEY`.

    Raises:
        UsageError: If an argument is invalid, the episodes have several rounds, or they would take over 2 GiB.
    """
    output_path = Path(out)
    if output_path.suffix != ".npz":
        raise UsageError(f"The output path {out} must end in .npz.")
    validate_episode_count(episodes)
    output_files.validate_output_file(output_path, "freeze")
    cell = build_single_cell(family, ways, shots, options)
    usage = Usage(is_training=split == "train", judges_samples=False)
    refuse_unused_options(inspect_mixture(Mixture.from_families(cell), group_options(options)["family"], usage))
    output_files.write_output_file(output_path, serialize_episodes(cell, split, episodes), "freeze")


def get_unsupported_reason(family: Family, split: str, episode_count: int) -> str | None:
    """Return why the first `episode_count` episodes of `split` cannot be frozen, or `None` if they can.

    To freeze episodes is to write them to an `.npz` file. The reason is a clause about the family, for an error
    message.
    """
    if family.spec.feedback == "rewards":
        return "its rollouts depend on the learner's actions, so there are no fixed episodes to write"
    episode = family.episodes(split, [0])
    if not isinstance(episode, Round):
        return "its episodes have several rounds"
    item_count = episode_count * (episode.support.x.shape[1] + episode.query.x.shape[1])
    plan = get_sampling_plan(family, split)
    input_count = item_count if plan is None else min(item_count, len(plan.pool.items))
    input_value_count = input_count * episode.query.x[0, 0].numel()
    other_value_count = item_count * (_OVERHEAD_PER_ITEM + episode.key.y[0, 0].numel())
    if input_value_count + other_value_count > _MAX_VALUE_COUNT:
        return f"{episode_count:,} episodes would take over 2 GiB"
    return None


def serialize_episodes(cell: Family, split: str, episode_count: int) -> bytes:
    """Return the content of an `.npz` file with the first `episode_count` episodes of `split`.

    Raises:
        UsageError: If the episodes depend on the learner or are too large.
    """
    cell.validate_split(split)
    reason = get_unsupported_reason(cell, split, episode_count)
    if reason:
        raise UsageError(f"{factory.get_family_label(cell)} cannot be frozen: {reason}.")
    metadata = _create_metadata(cell, split)
    tensors = _sample_tensors(cell, split, episode_count)
    arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in tensors.items()}
    buffer = BytesIO()
    np.savez_compressed(buffer, about=json.dumps(metadata), **arrays)
    return buffer.getvalue()


def _create_metadata(cell: Family, split: str) -> dict[str, Any]:
    metadata: dict[str, Any] = {
        "format": FORMAT,
        "version": get_library_version(),
        "family": factory.get_family_label(cell),
        "family_version": cell.version,
        "family_options": serialize_options(get_family_options(cell)),
        "split": split,
        "fingerprint": compute_fingerprint(cell, split),
        "caveat": cell.get_split_info(split).caveat,
    }
    target_space = cell.spec.targets
    if isinstance(target_space, Scaled):
        metadata |= {"target_mean": target_space.mean.tolist(), "target_scale": target_space.scale.tolist()}
    return metadata


def _sample_tensors(family: Family, split: str, episode_count: int) -> dict[str, Tensor]:
    """Return the file's arrays. The episodes refer to rows of `inputs`, which holds each item of a pool only once."""
    episode_indices = torch.arange(episode_count)
    plan = get_sampling_plan(family, split)
    if plan is None:
        episode = family.episodes(split, episode_indices)
        assert isinstance(episode, Round)
        episode_inputs = torch.cat([episode.support.x, episode.query.x], 1)
        inputs = episode_inputs.flatten(0, 1)
        input_indices = torch.arange(len(inputs)).view(episode_inputs.shape[:2])
    else:
        episode = plan.sample_episodes(plan.pool, *family.streams(split, episode_indices))
        pool_indices, input_indices = torch.cat([episode.support.x, episode.query.x], 1).unique(return_inverse=True)
        inputs = plan.pool.take(pool_indices)
    support, query, key = episode
    support_indices, query_indices = input_indices.split([support.x.shape[1], query.x.shape[1]], 1)
    tensors = {"inputs": inputs}
    if support.unlabelled.any():
        tensors["support_unlabelled"] = support.unlabelled
    return tensors | {
        "ways": query.ways.sum(1),
        "support_index": support_indices,
        "support_y": support.y,
        "support_mask": support.mask,
        "query_index": query_indices,
        "query_y": key.y,
        "query_mask": query.mask,
    }
