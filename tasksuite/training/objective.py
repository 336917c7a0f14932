"""The training loss of a batch, and its gradient as one vector."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tasksuite.core.errors import UsageError
from tasksuite.nn.backbone import find_backbones
from tasksuite.nn.checkpointing import checkpoint_blocks
from tasksuite.nn.conv_ops import EagerConvMode
from tasksuite.protocol import Learner, Round
from tasksuite.protocol.runner import compute_training_loss, embed_task_batches, map_items
from tasksuite.training import distributed
from tasksuite.training.batch import Batch
from tasksuite.training.recipe import Recipe


def has_embedding(learner: Learner[Any]) -> bool:
    """Return whether `learner` overrides `embed`, and so has a network that processes each item once."""
    return type(learner).embed is not Learner.embed


def list_trainable_parameters(module: nn.Module) -> list[nn.Parameter]:
    """Return the parameters of `module` that require a gradient, in the order of a flat gradient."""
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


class Objective(nn.Module):
    """Embeds the inputs of a batch, and returns the learner's mean training loss over its tasks.

    Args:
        learner: The learner to train.
        recipe: The training options.
        distributes_items: Whether the processes of a run divide the items to embed among themselves.
    """

    def __init__(self, learner: Learner[Any], recipe: Recipe, distributes_items: bool = False) -> None:
        super().__init__()
        self.learner = learner
        self.has_embedding = has_embedding(learner)
        self._distributes_items = distributes_items
        self._uses_bfloat16 = recipe.precision == "bfloat16"
        # Matrix convolutions need more memory, and lose too much precision in bfloat16.
        has_convolutions = any(isinstance(module, nn.Conv2d) for module in learner.modules())
        self._uses_matrix_convolutions = has_convolutions and not (self._uses_bfloat16 or recipe.memory)

    def forward(self, batch: Batch) -> Tensor:
        if not (self.has_embedding or batch.items):
            rounds = batch.rounds
        elif self.has_embedding and self.learner.traits.mixes_batch_items:
            rounds = [self._embed_each_task(round_, batch) for round_ in batch.rounds]
        else:
            rounds = self._embed_all_tasks(batch)
        return compute_training_loss(self.learner, rounds, batch.seeds)

    def _embed_all_tasks(self, batch: Batch) -> list[Round]:
        """Embed all inputs in one call, so that batch norm treats them as one batch."""
        inputs = [message.x for round_ in batch.rounds for message in (round_.support, round_.query)]
        embed = self._embed_items
        if self._distributes_items:
            embed = partial(distributed.embed_across_ranks, self._embed_items)
        if batch.items:
            table = map_items(embed, batch.items[0][None])[0]
            features = [table.index_select(0, indices.flatten()).unflatten(0, indices.shape) for indices in inputs]
        else:
            features = list(map_items(embed, torch.cat(inputs, 1)).split([x.shape[1] for x in inputs], 1))
        feature_iterator = iter(features)
        return [round_.with_inputs(lambda _: next(feature_iterator)) for round_ in batch.rounds]

    def _embed_each_task(self, round_: Round, batch: Batch) -> Round:
        if batch.items:
            round_ = round_.with_inputs(lambda indices: batch.items[0][indices])
        support = embed_task_batches(self._embed_items, round_.support)
        query = embed_task_batches(self._embed_items, round_.query)
        return Round(support, query, round_.key)

    def _embed_items(self, items: Tensor) -> Tensor:
        autocast = torch.autocast(items.device.type, torch.bfloat16) if self._uses_bfloat16 else nullcontext()
        conv_mode = EagerConvMode() if self._uses_matrix_convolutions and items.is_cpu else nullcontext()
        with autocast, conv_mode, self._create_checkpointing_context():
            features = self.learner.embed(items)
        return features.float() if features.dtype == torch.bfloat16 else features

    def _create_checkpointing_context(self) -> AbstractContextManager[None]:
        if not self.learner.traits.uses_checkpointing:
            return nullcontext()
        return checkpoint_blocks(backbone.network for backbone in find_backbones(self.learner))


def compute_flat_gradient(loss: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """Differentiate a scalar loss.

    Returns:
        The flat gradient: one vector with the gradient of each of `parameters` in turn, and then `loss` itself.

    Raises:
        UsageError: If `loss` depends on no trainable parameter.
    """
    if not loss.requires_grad:
        raise UsageError(
            "The loss depends on no trainable weight. Unfreeze a weight that the learner uses, or evaluate the "
            "learner without training."
        )
    gradients = torch.autograd.grad(loss, list(parameters), allow_unused=True, materialize_grads=True)
    return torch.cat([tensor.flatten() for tensor in (*gradients, loss.detach())])
