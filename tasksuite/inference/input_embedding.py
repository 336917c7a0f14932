"""Preprocesses and embeds a user's examples, in batches that fit in memory."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.core.memory import GIB, get_memory_limit
from tasksuite.core.progress import open_progress_bar
from tasksuite.families.user_data.examples import Examples
from tasksuite.families.user_data.preprocessors import Preprocessor
from tasksuite.inference.support_set import group_indices
from tasksuite.protocol import Family, Learner
from tasksuite.protocol.runner import create_embed_function
from tasksuite.runs.learner_probe import probe_learner
from tasksuite.sampling.embedding_cache import BATCH_VALUE_COUNT
from tasksuite.sampling.pools import LazyItems, to_float
from tasksuite.scoring.scorer import use_eval_mode

_MIN_BATCH_SIZE = 32


def _create_items(examples: Examples, preprocessor: Preprocessor) -> Tensor | LazyItems:
    """Return the preprocessed inputs. Those of kind `ready` are already tensors for the learner."""
    return examples.inputs if examples.kind == "ready" else preprocessor.create_items(examples)


def _validate_embedding_memory(examples: Examples, byte_count: int) -> None:
    required_bytes = 2 * byte_count  # A learner's state may hold a shuffled copy of the support.
    if required_bytes > get_memory_limit():
        raise UsageError(
            f"The embeddings of {examples.source} need about {required_bytes / GIB:,.1f} GiB of memory, and the limit "
            f"is {get_memory_limit() / GIB:,.1f} GiB. Pass fewer examples, or use a backbone with fewer features."
        )


class InputEmbedder:
    """Embeds examples with one learner on `device`, and returns the embeddings on the CPU."""

    def __init__(self, learner: Learner[Any], family: Family, device: torch.device) -> None:
        self._learner = learner
        self._family = family
        self._device = device

    def embed_examples(self, examples: Examples, preprocessor: Preprocessor, rows: np.ndarray | None = None) -> Tensor:
        """Return the embeddings, of shape `item ...`, of the examples at the indices `rows`, or by default of all.

        Raises:
            UsageError: If an input cannot be read, or the embeddings would exceed the memory limit.
        """
        return self._embed_items(examples, _create_items(examples, preprocessor), rows)

    def embed_queries(self, queries: Examples, preprocessor: Preprocessor) -> Tensor | LazyItems:
        """Return the embeddings of all queries. Those of a large one-hot encoding are computed as they are read."""
        items = _create_items(queries, preprocessor)
        if isinstance(items, LazyItems) and queries.kind == "columns" and not self._learner.traits.mixes_batch_items:
            embed = create_embed_function(self._learner.to(self._device))
            return replace(items, read=lambda rows: embed(items.read(rows).to(self._device)).cpu())
        return self._embed_items(queries, items)

    def _embed_items(self, examples: Examples, items: Tensor | LazyItems, rows: np.ndarray | None = None) -> Tensor:
        probe_learner(self._learner, self._family)
        row_indices = torch.arange(len(examples)) if rows is None else torch.from_numpy(rows)
        embed = create_embed_function(self._learner.to(self._device))
        batches = self._split_batches(examples, items, row_indices)
        embeddings = None
        with use_eval_mode(self._learner), open_progress_bar("Reading", len(row_indices)) as progress_bar:
            for batch in batches:
                batch_embeddings = embed(to_float(items.index_select(0, row_indices[batch])).to(self._device))
                if embeddings is None:
                    _validate_embedding_memory(examples, len(row_indices) * batch_embeddings[0].nbytes)
                    embeddings = batch_embeddings.new_empty(len(row_indices), *batch_embeddings.shape[1:])
                embeddings[batch] = batch_embeddings
                progress_bar.advance(len(batch))
        assert embeddings is not None
        return embeddings.cpu()

    def _split_batches(self, examples: Examples, items: Tensor | LazyItems, row_indices: Tensor) -> list[Tensor]:
        """Return batches of positions in `row_indices`."""
        positions = torch.arange(len(row_indices))
        if not self._learner.traits.mixes_batch_items:
            item_size = items.index_select(0, row_indices[:1]).numel()
            return list(positions.split(max(_MIN_BATCH_SIZE, BATCH_VALUE_COUNT // item_size)))
        # An embedding depends on the rest of its batch, so each task is exactly one batch.
        if examples.tasks is None:
            return [positions]
        return [torch.tensor(indices) for indices in group_indices(examples.tasks[row_indices.numpy()]).values()]
