"""Attention PixelCNN, for few-shot image generation (Reed et al. 2018)."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from tasksuite.agents.networks.decoder import POSITION_SIZE, PatchMemory, PixelDistribution, compute_patch_centres
from tasksuite.agents.networks.pixel_head import PixelHead, apply_channels_last
from tasksuite.agents.pooling.cnp import CNP, CNPState
from tasksuite.core.errors import UsageError
from tasksuite.predictions import Prediction
from tasksuite.protocol import Evidence, Query, Spec, concatenate_items
from tasksuite.protocol.learner import Requirements
from tasksuite.protocol.pixels import Pixels

_COORDINATE_COUNT = 2
_PATCH_STRIDE = 2


class AttentionPixelCNN(CNP):
    """Attention PixelCNN: each pixel attends to the support's patches, by content and position (Reed et al. 2018).

    Departures from the paper:

    - There is one attention layer, in the middle of the decoder.
    - An attention query outputs a position and a precision, and a patch's score falls with its squared distance from
      that position. The paper appends coordinates to the keys.

    Raises:
        UsageError: If `options.filters` leaves no room for content in an attention key.
    """

    requirements = Requirements("images to generate", targets=Pixels) & CNP.requirements
    attends = True
    head: PixelHead

    def __init__(self, spec: Spec, options: CNP.Options) -> None:
        size = options.filters
        if size <= POSITION_SIZE:
            raise UsageError(
                f"learner.filters must exceed {POSITION_SIZE}, the size of an attention key's position; got {size}."
            )
        super().__init__(spec, options)
        assert isinstance(spec.targets, Pixels)
        # The features of a patch's key and of its value, other than those that encode its position.
        self.content_sizes = [size - POSITION_SIZE, size - _COORDINATE_COUNT]
        self.patch_encoder = nn.Sequential(
            nn.Conv2d(spec.targets.shape[0], size, 6, stride=_PATCH_STRIDE, padding=2),
            nn.SiLU(),
            nn.Conv2d(size, size, 3, padding=1),
            nn.SiLU(),
            nn.Conv2d(size, sum(self.content_sizes), 3, padding=1),
        )
        self.null_patch = nn.Parameter(torch.zeros(2, size))  # A key and a value that are never masked.

    def observe(self, state: CNPState, evidence: Evidence) -> CNPState:
        visible_evidence = evidence._replace(mask=evidence.mask & self.options.remember)
        return super().observe(state, evidence)._replace(support_rounds=(*state.support_rounds, visible_evidence))

    def _encode_patches(self, support: Evidence) -> PatchMemory:
        """Encode the patches of all support images as attention keys and values, of shape `task patch filters`."""
        images = self.head.to_padded_image(support.y)  # task item height width channel
        contents = apply_channels_last(self.patch_encoder, 3 * images)
        key_contents, value_contents = contents.split(self.content_sizes, -1)
        positions = compute_patch_centres(images.shape[2], images.shape[3], _PATCH_STRIDE, images.device)
        positions = positions.to(images.dtype).expand(*contents.shape[:-1], _COORDINATE_COUNT)
        # With this term, a dot product gives the negative squared distance from the query's position, up to a constant.
        quadratic_terms = -positions.square().sum(-1, keepdim=True) / 2
        keys = torch.cat([positions, quadratic_terms, key_contents], -1).flatten(1, 3)
        values = torch.cat([positions, value_contents], -1).flatten(1, 3)
        mask = support.mask.repeat_interleave(contents.shape[2] * contents.shape[3], 1)
        null_key, null_value = self.null_patch[:, None, None].expand(-1, len(mask), 1, -1)
        return PatchMemory(
            torch.cat([null_key, keys], 1),
            torch.cat([null_value, values], 1),
            nn.functional.pad(mask, (1, 0), value=True),
        )

    def predict(self, state: CNPState, query: Query) -> Prediction:
        prediction = super().predict(state, query)
        assert isinstance(prediction, PixelDistribution)
        patches = self._encode_patches(concatenate_items(state.support_rounds))

        def expand_to_queries(field: Tensor) -> Tensor:
            return field[:, None].expand(-1, query.mask.shape[1], *field.shape[1:])

        return replace(prediction, patches=PatchMemory(*map(expand_to_queries, patches)))
