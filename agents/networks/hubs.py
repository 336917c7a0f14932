"""Pretrained models from torchvision, timm and Hugging Face, each with its own preprocessing."""

import logging
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tasksuite.agents.networks.hf_images import ImageModel
from tasksuite.agents.networks.hf_text import load_text_model
from tasksuite.agents.networks.image_transforms import ImageTransform, wrap_image_processor
from tasksuite.core import registry
from tasksuite.core.errors import UsageError, create_unknown_name_error, require_extra
from tasksuite.data import hash_model_directory
from tasksuite.nn.feature_versions import FEATURE_VERSION

_logger = logging.getLogger(__name__)

Preprocess = Callable[[Tensor], Tensor]


class ModelSource(NamedTuple):
    """Identifies a pretrained model and how its features are computed. Its hash names the cache of those features."""

    hub: str  # "hf", "timm" or "torchvision"
    name: str
    revision: str  # a commit, the hash of a local directory, or the release of the library
    text: bool  # whether the inputs are text rather than images
    version: int = FEATURE_VERSION  # of the computation of the features
    layers_hash: str = ""  # of a local sentence-transformers model's dense layers, which `revision` does not cover

    def __str__(self) -> str:
        return f"{self.hub}:{self.name}"


def _hash_layers(directory: Path) -> str:
    """Hash the modules that follow pooling in a local sentence-transformers model, such as `2_Dense`."""
    layer_directories = sorted(path for path in directory.glob("[2-9]_*") if path.is_dir() and any(path.iterdir()))
    return "".join(map(hash_model_directory, layer_directories))


def resolve_source(backbone: str, text: bool) -> ModelSource:
    """Identify the model that `backbone` names, without loading it.

    Only a Hugging Face model whose configuration is not cached needs a connection.

    Args:
        backbone: `hf:NAME`, `timm:NAME` or `torchvision:NAME`. `NAME` may be a local directory, or end in `@REVISION`.
        text: Whether the inputs are text rather than images.

    Raises:
        UsageError: If the hub does not support the inputs, its library is not installed, or the model is not found.
    """
    hub, _, name = backbone.partition(":")
    if hub != "hf" and text:
        raise UsageError(f"{backbone} takes images. For text, try hf:sentence-transformers/all-MiniLM-L6-v2.")
    if hub != "torchvision":
        require_extra("transformers" if hub == "hf" else "timm", "pretrained", backbone)
    if not name:
        raise UsageError(f"Name a model after {backbone}, as in hf:facebook/dinov2-small.")
    directory = registry.get_model_directory(backbone)
    if directory:
        revision = hash_model_directory(directory)
        return ModelSource(hub, str(directory), revision, text, layers_hash=_hash_layers(directory))
    if hub != "hf":  # The library's release determines which weights a name means.
        return ModelSource(hub, name, version(hub), text)
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    name, _, revision = name.partition("@")
    with _convert_hub_errors(backbone):
        config_path = try_to_load_from_cache(name, "config.json", revision=revision or None)
        if not isinstance(config_path, str):
            config_path = hf_hub_download(name, "config.json", revision=revision or None)
    return ModelSource(hub, name, Path(config_path).parent.name, text)  # A snapshot's directory is named by its commit.


@contextmanager
def _convert_hub_errors(backbone: object) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # Each hub and each HTTP client raises its own types.
        cause = str(error).strip().partition("\n")[0][:300].rstrip(".")
        raise UsageError(
            f"Cannot load {backbone}: {cause or type(error).__name__}. Check its name, and the connection."
        ) from None


def load_model(source: ModelSource) -> tuple[Preprocess, nn.Module]:
    """Load a model, and download it if necessary.

    Returns:
        A function from a family's inputs to the model's, and a network from those to features of shape `item feature`.

    Raises:
        UsageError: If the model cannot be loaded, lacks weights, or takes other inputs.
    """
    _logger.info("Loading %s.", source)
    loaders = {"hf": _load_hugging_face_model, "timm": _load_timm_model, "torchvision": _load_torchvision_model}
    # torch reports a download on standard output, which is reserved for results.
    with _convert_hub_errors(source), torch.random.fork_rng(devices=[]), redirect_stdout(sys.stderr):
        preprocess, network = loaders[source.hub](source)
    return preprocess, network.eval()


def _load_torchvision_model(source: ModelSource) -> tuple[Preprocess, nn.Module]:
    from torchvision import models

    name, _, weights_name = source.name.partition("@")
    model_names = models.list_models(models)
    if name not in model_names:
        raise create_unknown_name_error("torchvision model", name, model_names)
    weights = models.get_model_weights(name)[weights_name or "DEFAULT"]
    network = models.get_model(name, weights=weights)
    classifier_types = nn.Linear | nn.Conv2d if source.version > 1 else nn.Linear  # SqueezeNet's is a convolution.
    layer_names = [layer_name for layer_name, layer in network.named_modules() if isinstance(layer, classifier_types)]
    if layer_names:
        network.set_submodule(layer_names[-1], nn.Identity())
    side = weights.transforms().crop_size[0]
    uncropped = weights.transforms(resize_size=side)
    return ImageTransform(weights.transforms(), uncropped, side, version=source.version), network


def _load_timm_model(source: ModelSource) -> tuple[Preprocess, nn.Module]:
    import timm
    from timm import data

    name = f"local-dir:{source.name}" if Path(source.name).is_dir() else source.name.removeprefix("timm/")
    network = timm.create_model(name, pretrained=True, num_classes=0)
    config = data.resolve_model_data_config(network)
    cropping = data.create_transform(**config)
    uncropped = data.create_transform(**config | {"crop_pct": 1.0})
    channel_count, _, crop_size = config["input_size"]
    return ImageTransform(cropping, uncropped, crop_size, channel_count, source.version), network


@contextmanager
def _silence_transformers() -> Iterator[None]:
    """Hide the progress bars of transformers, and its warning about each unused classifier weight."""
    from transformers import logging as hf_logging

    verbosity = hf_logging.get_verbosity()
    shows_progress = hf_logging.is_progress_bar_enabled()
    hf_logging.set_verbosity_error()
    hf_logging.disable_progress_bar()
    try:
        yield
    finally:
        hf_logging.set_verbosity(verbosity)
        if shows_progress:
            hf_logging.enable_progress_bar()


def _get_model_class(source: ModelSource, config: Any) -> Any:
    """Return the transformers class with which to load the model: `AutoModel`, except for two architectures.

    `AutoModel` would drop the projection of a single CLIP tower, and load any DPR encoder as the question encoder.
    """
    import transformers

    architectures = config.architectures or ()
    for name in architectures if source.version > 1 else ():
        if name.endswith(("ModelWithProjection", "DPRContextEncoder")):
            return getattr(transformers, name, transformers.AutoModel)
    return transformers.AutoModel


@_silence_transformers()
def _load_hugging_face_model(source: ModelSource) -> tuple[Preprocess, nn.Module]:
    import transformers

    options: dict[str, Any] = {"trust_remote_code": False}
    if not Path(source.name).is_dir():
        options["revision"] = source.revision
    config = transformers.AutoConfig.from_pretrained(source.name, **options)
    model_options = {"dtype": torch.float32, "output_loading_info": True}
    if source.version > 1 and config.model_type == "data2vec-vision":  # It would drop the checkpoint's pooler.
        model_options["add_pooling_layer"] = True
    model, report = _get_model_class(source, config).from_pretrained(source.name, **model_options, **options)
    missing_keys = sorted(report["missing_keys"])
    for key in missing_keys:
        is_unused_decoder = source.text and key.startswith("decoder.")
        if not ("pooler" in key or is_unused_decoder):
            raise UsageError(f"{source} lacks weights such as {key}, so its features would be random.")
    paired = hasattr(model, "get_text_features") and hasattr(model, "get_image_features")  # as CLIP is
    if not paired and model.main_input_name != ("input_ids" if source.text else "pixel_values"):
        input_kind = "text" if source.text else "images"
        raise UsageError(f"{source} does not take {input_kind}, which this family has. Choose a model of {input_kind}.")
    if source.text:
        return load_text_model(source.name, model, paired, options, source.version)
    processor = transformers.AutoImageProcessor.from_pretrained(source.name, **options)
    transform = replace(wrap_image_processor(processor), version=source.version)
    return transform, ImageModel(model, paired, pooled=not missing_keys, version=source.version)


def compute_feature_maps(transform: Any, network: Any, x: Tensor) -> Tensor:
    """Return the last feature map of the square images `x`, uncropped, of shape `item feature height width`."""
    pixels = transform(x, uncropped=True)
    if isinstance(network, ImageModel):
        states = network.compute_hidden_states(pixels)
    else:
        states = network.forward_features(pixels)
    if states.ndim == 4:
        return states.movedim(-1, 1) if states.shape[1] == states.shape[2] != states.shape[3] else states
    side = math.isqrt(states.shape[1])  # Class and register tokens precede the patches.
    return states[:, -(side**2) :].mT.unflatten(2, (side, side))
