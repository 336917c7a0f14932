"""Guided networks for few-shot segmentation."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from gymnasium.spaces import Space
from torch import Tensor, nn
from torch.nn import functional

from tasksuite.agents.dense.feature_maps import RegionEncoder, UNet
from tasksuite.agents.networks.encoders import (
    BackboneSource,
    EncoderOptions,
    build_network,
    get_backbone_name,
    probe_user_network,
)
from tasksuite.agents.networks.pretrained import create_feature_map_encoder
from tasksuite.core import registry
from tasksuite.core.errors import UsageError, create_unknown_name_error
from tasksuite.nn.backbone import register_backbone
from tasksuite.predictions import Prediction, compute_masked_mean
from tasksuite.protocol import Evidence, Key, Learner, PackedRounds, Query, Spec
from tasksuite.protocol.learner import Requirements
from tasksuite.protocol.targets import Outline
from tasksuite.spaces import is_image

BACKBONES = {"auto": UNet, "unet": UNet, "regions": RegionEncoder}
_DECODER_WIDTH = 8


class GuidedState(NamedTuple):
    """The sum of the support's pooled features: of the object, and of the background."""

    guide_sums: Tensor | float = 0.0  # task 2 feature


def _create_map_encoder(space: Space[Any], backbone: BackboneSource) -> nn.Module:
    if registry.is_pretrained_name(backbone):
        return create_feature_map_encoder(space, backbone)
    if isinstance(backbone, str) and not registry.get_reference_file(backbone):
        if backbone not in BACKBONES:
            choices = [*BACKBONES, "hf:NAME", "timm:NAME", "FILE.py:NAME"]
            raise create_unknown_name_error("backbone for masks", backbone, choices)
        channel_count = (space.shape or ())[0]
        return BACKBONES[backbone](channel_count)
    network = build_network(space, backbone)
    features = probe_user_network(network, space)
    if features.ndim != 4:
        raise UsageError(
            "guided needs a backbone that gives maps of shape `item feature height width`, but for 2 items "
            f"learner.backbone returns the shape {list(features.shape)}."
        )
    return network.train()


class Guided(Learner[GuidedState]):
    """Segments a query by comparing its features with those pooled over the support's masks (Rakelly et al. 2018).

    Departures from the paper:

    - The decoder receives the cosine of each pixel's features with the two pooled vectors, instead of tiled copies of
      them. It also receives each cosine minus its maximum over the image.
    - The backbone is a small U-Net, `regions`, or the feature map of a frozen pretrained model, instead of VGG-16.
    - The loss adds a soft intersection over union to the cross-entropy, because the objects are small.
    """

    @dataclass(frozen=True)
    class Options(EncoderOptions):
        pass

    requirements = Requirements("images to segment", targets=Outline, condition=lambda spec: is_image(spec.inputs))

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec, options)
        if options.finetune:
            raise UsageError("guided keeps a pretrained backbone frozen. Leave out learner.finetune.")
        self.encoder = _create_map_encoder(spec.inputs, options.backbone)
        backbone_name = "unet" if options.backbone == "auto" else get_backbone_name(options.backbone, spec.inputs)
        register_backbone(self.encoder, backbone_name)
        self.direct = nn.Conv2d(4, 1, 1)  # a linear path around the decoder
        self.decoder = nn.Sequential(
            nn.Conv2d(4, _DECODER_WIDTH, 1),
            nn.ReLU(),
            nn.Conv2d(_DECODER_WIDTH, 1, 3, padding=1, padding_mode="replicate"),
        )
        with torch.no_grad():  # The linear path starts as a nearest-vector classifier, which works before training.
            self.direct.weight.copy_(torch.tensor([0.5, -0.5, 0.5, 0.0]).view(1, 4, 1, 1))
            self.direct.bias.zero_()  # type: ignore[union-attr]

    def embed(self, x: Tensor) -> Tensor:
        """Return feature maps, of shape `item height width feature`."""
        return self.encoder(x).movedim(1, -1)

    def init(self, seeds: Tensor) -> GuidedState:
        return GuidedState()

    def observe(self, state: GuidedState, evidence: Evidence) -> GuidedState:
        """Add each support image's mean object features and mean background features, normalized, to the sums."""
        x = evidence.x
        height, width = x.shape[2:4]
        annotations = functional.adaptive_avg_pool2d(evidence.y.to(x.dtype).flatten(0, 1), (height, width))
        annotations = annotations.view(*evidence.y.shape[:3], height * width)  # task item 2 pixel
        # If no background pixel is annotated, the background vector pools the entire image.
        annotations = annotations + torch.tensor([[0.0], [1e-9]], dtype=x.dtype, device=x.device)
        valid_mask = evidence.mask[..., None, None] & (annotations.sum(-1, keepdim=True) > 0)
        pooled = functional.normalize(functional.normalize(annotations, 1, -1) @ x.flatten(2, 3), dim=-1)
        return GuidedState(state.guide_sums + torch.where(valid_mask, pooled, 0).sum(1))

    def predict(self, state: GuidedState, query: Query) -> Prediction:
        assert isinstance(state.guide_sums, Tensor), "observe precedes predict, even if the evidence is empty."
        assert isinstance(self.spec.targets, Outline)
        x = query.x
        guides = functional.normalize(state.guide_sums, dim=-1)
        dot_products = (x.flatten(1, 3) @ guides.mT).view(*x.shape[:4], 2)
        cosines = (dot_products / x.norm(dim=-1, keepdim=True).clamp(min=1e-6)).flatten(0, 1)
        cosine_maps = torch.cat([cosines, cosines - cosines.amax((1, 2), keepdim=True)], -1).movedim(-1, 1)
        logits = 10 * self.direct(cosine_maps) + self.decoder(5 * cosine_maps)
        mask_size = (self.spec.targets.shape or ())[1:]
        logits = functional.interpolate(logits, mask_size, mode="bilinear")
        return self.spec.targets.prediction(logits.view(*x.shape[:2], -1))

    def training_loss(self, seeds: Tensor, rounds: PackedRounds, key: Key) -> Tensor:
        prediction = self.unroll(seeds, rounds)
        probabilities = prediction.outputs.sigmoid()  # type: ignore[attr-defined]
        object_mask = key.y[:, :, 0].flatten(2)
        object_area = object_mask.sum(-1)
        intersection = (probabilities * object_mask).sum(-1)
        soft_iou = intersection / (probabilities.sum(-1) + object_area - intersection + 1e-6)
        scaled_cross_entropy = -prediction.log_prob(key.y) / object_area.clamp(min=1) / 4
        return compute_masked_mean(1 - soft_iou + scaled_cross_entropy, rounds.query.mask)
