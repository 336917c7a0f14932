"""Builds the encoder that `learner.backbone` selects: a network from an input space to feature vectors."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, singledispatch
from inspect import signature
from typing import Any, TypeGuard

import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Space
from torch import Tensor, nn
from torch.nn import functional

from tasksuite.agents.networks.code import TokenCounts, create_code_encoder
from tasksuite.agents.networks.conv4 import create_conv4, create_item_norm_conv4, create_wide_conv4
from tasksuite.agents.networks.pretrained import create_pretrained_encoder
from tasksuite.agents.networks.resnet12 import create_resnet12
from tasksuite.agents.networks.sequences import NgramCounts, TokenEncoder, create_ngram_encoder
from tasksuite.agents.networks.strokes import create_stroke_encoder
from tasksuite.agents.networks.vectors import (
    DiscreteEmbedding,
    FourierFeatures,
    InputScaler,
    create_mlp_encoder,
    create_policy_encoder,
)
from tasksuite.core import registry
from tasksuite.core.errors import UsageError, create_unknown_name_error
from tasksuite.nn.backbone import register_backbone
from tasksuite.nn.backbone_outputs import select_features
from tasksuite.nn.backbone_probe import probe_backbone
from tasksuite.nn.backbone_profile import get_profiles
from tasksuite.nn.batch_statistics import freeze_running_statistics
from tasksuite.nn.module_copy import copy_module
from tasksuite.protocol import Spec
from tasksuite.protocol.learner import Preprocessor, Requirements, find_preprocessor
from tasksuite.spaces import Text, create_dummy_batch, describe_space, is_image, to_channels_last

BackboneSource = str | nn.Module
"""A value of `learner.backbone`: a built-in name, a pretrained model's name, `file.py:name`, or a module."""

_MIN_IMAGE_SIDE = 16
_MAX_IMAGE_SIDE = 128  # The built-in convolutional backbones downscale an image whose shorter side exceeds this.
_DOWNSCALED_SIDE = 84


@dataclass(frozen=True)
class EncoderOptions:
    """The options of any learner with a backbone."""

    backbone: BackboneSource = "auto"
    """The encoder of the inputs: a built-in name, `hf:NAME`, `timm:NAME`, `torchvision:NAME`, `FILE.py:NAME` or a
    torch module. `auto` selects one for the input space."""
    finetune: bool = False
    """Whether a pretrained backbone is trained too. Otherwise it is frozen, and its features are cached."""
    transductive: bool = False
    """Whether the backbone or the learner may let one query's prediction depend on the other queries. In MAML, the
    queries then supply their own batch norm statistics instead of using the support's. Every result is marked."""


class ImageDownscaler(Preprocessor):
    """Resizes images so that their shorter side has 84 pixels."""

    def preprocess(self, x: Tensor) -> Tensor:
        scale_factor = _DOWNSCALED_SIDE / min(x.shape[-2:])
        return functional.interpolate(x, scale_factor=scale_factor, mode="bilinear", antialias=True)


def _supports_convolutions(space: Space[Any]) -> TypeGuard[Box]:
    return is_image(space) and min(space.shape[1:]) >= _MIN_IMAGE_SIDE


def _create_image_encoder(create_network: Callable[[int], nn.Module], space: Space[Any]) -> nn.Module:
    if not _supports_convolutions(space):
        raise UsageError(
            f"The selected backbone needs images of {_MIN_IMAGE_SIDE} x {_MIN_IMAGE_SIDE} or more, not "
            f"{describe_space(space)}. Try learner.backbone=mlp."
        )
    network = create_network(space.shape[0])
    if min(space.shape[1:]) > _MAX_IMAGE_SIDE and find_preprocessor(network) is None:
        return nn.Sequential(ImageDownscaler(), network)
    return network


def _create_text_encoder(create_network: Callable[[], nn.Module], space: Space[Any]) -> nn.Module:
    if not isinstance(space, Text):
        raise UsageError(f"The selected backbone needs text, not {describe_space(space)}. Use learner.backbone=auto.")
    return create_network()


@singledispatch
def default_encoder(space: Space[Any]) -> nn.Module:
    """Create the backbone `auto` for the input space `space`. Add a new space with `@default_encoder.register`.

    Returns:
        A network from inputs of shape `item ...` to features of shape `item feature`.

    Raises:
        UsageError: If no encoder is registered for the class of `space`.
    """
    raise UsageError(f"No encoder is registered for {space}. Register one with @default_encoder.register.")


@default_encoder.register(Box)
def _create_box_encoder(space: Box) -> nn.Module:
    return _create_image_encoder(create_conv4, space) if _supports_convolutions(space) else create_mlp_encoder(space)


default_encoder.register(Discrete, DiscreteEmbedding)
default_encoder.register(MultiDiscrete, TokenEncoder)
default_encoder.register(Text, lambda space: create_ngram_encoder())

BACKBONES: dict[str, Callable[[Space[Any]], nn.Module]] = {
    "auto": default_encoder,
    "mlp": create_mlp_encoder,
    "policy": create_policy_encoder,
    "scaled": InputScaler,
    "conv4": partial(_create_image_encoder, create_conv4),
    "conv4-item": partial(_create_image_encoder, create_item_norm_conv4),
    "conv4-thin": partial(_create_image_encoder, partial(create_conv4, filter_count=32)),
    "conv4-wide": partial(_create_image_encoder, create_wide_conv4),
    "resnet12": partial(_create_image_encoder, create_resnet12),
    "strokes": partial(_create_image_encoder, create_stroke_encoder),
    "ngrams": partial(_create_text_encoder, NgramCounts),
    "counts": partial(_create_text_encoder, TokenCounts),
    "code": partial(_create_text_encoder, create_code_encoder),
    "fourier": FourierFeatures,
    "identity": lambda space: nn.Flatten(),
}


def has_default_encoder(space: Space[Any]) -> bool:
    """Return whether `default_encoder` has an implementation for `space`."""
    return default_encoder.dispatch(type(space)) is not default_encoder.dispatch(object)


def _find_missing_encoder(spec: Spec) -> str | None:
    return None if has_default_encoder(spec.inputs) else f"has no encoder for {spec.inputs}"


ENCODER_REQUIREMENTS = Requirements(checks=(_find_missing_encoder,))
"""The requirements of a learner that calls `create_encoder`."""


def get_backbone_name(backbone: BackboneSource, space: Space[Any]) -> str:
    """Return the name under which reports show `backbone` on the input space `space`."""
    if not isinstance(backbone, str):
        return type(backbone).__name__
    if backbone == "auto" and isinstance(space, Discrete):
        return "table"
    if backbone == "auto" and isinstance(space, Box):
        return "conv4" if _supports_convolutions(space) else "mlp"
    return registry.get_display_name(backbone)


def build_network(space: Space[Any], backbone: BackboneSource) -> nn.Module:
    """Return a new instance of a built-in or user-defined backbone, without probing it.

    Raises:
        UsageError: If `backbone` is an unknown name, or does not give a torch module.
    """
    definition: Any = backbone
    if isinstance(backbone, str):
        if not registry.get_reference_file(backbone) and backbone not in BACKBONES:
            choices = [*BACKBONES, *(f"{hub}:NAME" for hub in registry.HUBS), "FILE.py:NAME"]
            raise create_unknown_name_error("backbone", backbone, choices)
        definition = BACKBONES.get(backbone) or registry.load_reference(backbone)
    if isinstance(definition, nn.Module):
        return copy_module(definition)
    network = definition
    if callable(definition):
        network = definition(space) if signature(definition).parameters else definition()
    if not isinstance(network, nn.Module):
        raise UsageError(f"{backbone} gives a {type(network).__name__}, and a backbone must be a torch module.")
    return network


def _convert_to_channels_last(network: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return to_channels_last(inputs[0])


def _preprocess_inputs(network: nn.Module, x: Tensor) -> Tensor:
    preprocessor = find_preprocessor(network)
    return x if preprocessor is None else preprocessor.preprocess(x)


def probe_user_network(network: nn.Module, space: Space[Any]) -> Tensor:
    """Probe and repair a user's backbone, as `probe_backbone` does, and return the features of 2 items."""
    return probe_backbone(network, space, partial(_preprocess_inputs, network))


def _compute_sample_features(network: nn.Module, space: Space[Any]) -> Tensor:
    """Return the features that `network` gives for 2 dummy items of `space`, or raise a UsageError if it fails."""
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # They would be about fused kernels.
            output = network.eval()(_preprocess_inputs(network, create_dummy_batch(space, 2)))
    except (RuntimeError, IndexError) as error:
        raise UsageError(
            f"The backbone cannot take {describe_space(space)}. Its forward pass failed: {error}"
        ) from None
    _, (features,) = select_features(network, space, {2: output})
    return features


def create_encoder(space: Space[Any], backbone: BackboneSource, finetune: bool = False) -> tuple[nn.Module, int]:
    """Build a network from inputs of shape `item ...` to features of shape `item feature`.

    The network may begin with a `Preprocessor`.

    Args:
        space: The space of the inputs.
        backbone: A name, a module (which is copied), or a `file.py:name` that holds a module, or a class or function
            that creates one from the space or from no arguments. A user's module is probed and repaired.
        finetune: Whether a pretrained backbone is trained too.

    Returns:
        The network, in training mode, and its number of features.

    Raises:
        UsageError: If the backbone is unknown, or gives no features for `space`.
    """
    if registry.is_pretrained_name(backbone):
        network = create_pretrained_encoder(space, backbone, finetune)
    elif finetune:
        raise UsageError(
            "learner.finetune is for a pretrained backbone. Any other backbone is always trained, except for the "
            "parameters that it freezes, so leave the option out."
        )
    else:
        network = build_network(space, backbone)
    freeze_running_statistics(network, include_trainable=False)
    is_built_in = registry.is_pretrained_name(backbone) or (isinstance(backbone, str) and backbone in BACKBONES)
    features = _compute_sample_features(network, space) if is_built_in else probe_user_network(network, space)
    suits_channels_last = any(profile.suits_channels_last for profile in get_profiles(network).values())
    if features.ndim > 2:
        network = nn.Sequential(network, nn.Flatten())
    if suits_channels_last:
        network.register_forward_pre_hook(_convert_to_channels_last)
    register_backbone(network, get_backbone_name(backbone, space))
    return network.train(), features[0].numel()
