"""A pretrained model as a backbone: frozen with cached features, or fine-tuned."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import lru_cache
from hashlib import sha256
from typing import Any, Self

import numpy as np
import torch
from gymnasium.spaces import Space
from torch import Tensor, nn
from torch.nn import functional

from tasksuite.agents.networks import hubs
from tasksuite.agents.networks.traceable_transforms import create_traceable_transform
from tasksuite.core import registry
from tasksuite.core.blob_cache import BlobCache
from tasksuite.core.errors import UsageError
from tasksuite.nn.batch_statistics import freeze_running_statistics
from tasksuite.nn.feature_versions import VersionedFeatures, get_initial_version
from tasksuite.protocol import Preprocessor
from tasksuite.readers.image_files import compute_cache_key
from tasksuite.spaces import Text, describe_space, is_image

FEATURE_NORM = 3.0
"""The norm of every feature vector. At this norm, a softmax over squared distances is roughly calibrated."""

_BATCH_SIZE = 16
_TOKENIZER_BATCH_SIZE = 1024
_ADAPTER_WIDTH = 64
_COMMIT_HASH_LENGTH = 40
_load_cached_model = lru_cache(maxsize=2)(hubs.load_model)


def _normalize_features(features: Tensor) -> Tensor:
    return FEATURE_NORM * functional.normalize(features, dim=-1)


def _generate_batches(source: hubs.ModelSource, x: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield indices into `x` and the model's inputs. Texts of a batch have one length, so padding has no effect."""
    preprocess, _ = _load_cached_model(source)
    if not source.text:
        for indices in torch.arange(len(x)).split(_BATCH_SIZE):
            yield indices, preprocess(x[indices])
        return
    for indices in x.count_nonzero(1).argsort().cpu().split(_TOKENIZER_BATCH_SIZE):
        tokens = preprocess(x[indices])
        lengths = tokens[:, 1].count_nonzero(-1).cpu()
        for length in lengths.unique():
            for positions in (lengths == length).nonzero()[:, 0].split(2 * _BATCH_SIZE):
                yield indices[positions], tokens[positions]


def _require_deterministic(source: hubs.ModelSource, network: nn.Module, inputs: Tensor, features: Tensor) -> None:
    if not torch.allclose(network(inputs), features, atol=1e-4 * float(features.abs().max()), equal_nan=True):
        raise UsageError(f"{source} is random in evaluation mode, so it gives no fixed features. Use another model.")


@torch.no_grad()
def _compute_feature_bytes(source: hubs.ModelSource, x: Tensor) -> list[bytes]:
    """Return the model's features for each item of `x`, as float32 bytes."""
    network = _load_cached_model(source)[1].to(x.device)
    rows: dict[int, bytes] = {}
    for indices, inputs in _generate_batches(source, x):
        with torch.random.fork_rng(devices=[]):
            generator_state = torch.get_rng_state()
            features = network(inputs)
            if not rows and not torch.equal(generator_state, torch.get_rng_state()):
                _require_deterministic(source, network, inputs, features)
        rows.update(zip(indices.tolist(), map(np.ndarray.tobytes, features.float().cpu().numpy()), strict=True))
    return [rows[index] for index in range(len(x))]


class FrozenEncoder(Preprocessor, VersionedFeatures):
    """Computes a frozen model's features, and caches them on disk by the content of each input.

    The model is loaded only on a cache miss. A run stores the model's revision and none of its weights.
    """

    revision: Tensor

    def __init__(self, backbone: str, source: hubs.ModelSource) -> None:
        super().__init__()
        self._source = source
        self.register_buffer("revision", torch.tensor(list(source.revision.ljust(64).encode()), dtype=torch.uint8))
        # This key hashes the model's name, or a local model's content, so a run's weights load into no other model.
        identity = source.revision if registry.get_model_directory(backbone) else backbone
        self.register_buffer(f"of_{compute_cache_key([identity])}", torch.zeros(1))
        self._layers_key = f"layers_{compute_cache_key([source.layers_hash])}"
        self.select_version(source.version)

    def select_version(self, version: int) -> None:
        """Make the state-dict keys match those of a run that was stored with the feature version `version`.

        From version 2, the dense layers of a local sentence-transformers model are applied. A marker buffer is then
        named after their hash, so that the run fails to load if they have changed.
        """
        if self._source.layers_hash:  # Version 1 does not apply those layers.
            self.register_buffer(self._layers_key, torch.zeros(1) if version > 1 else None)

    @property
    def source(self) -> hubs.ModelSource:
        """The model to load. A Hugging Face model has the commit in the `revision` buffer, which a run stores."""
        source = self._source._replace(version=int(self.feature_version))
        if len(source.revision) != _COMMIT_HASH_LENGTH:
            return source
        return source._replace(revision=bytes(self.revision.tolist()).decode().strip())

    def preprocess(self, x: Tensor) -> Tensor:
        """Return the frozen model's normalized features of `x`, from a disk cache keyed by each item's content."""
        source = self.source
        items = x.detach().cpu().contiguous().numpy()
        shape_suffix = b"" if source.text else repr(items.shape[1:]).encode()
        contents = (np.trim_zeros(item, "b") if source.text else item for item in items)
        keys = [sha256(content).digest()[:16] + shape_suffix for content in contents]
        cache = BlobCache(f"features-{compute_cache_key(source)}")
        rows = cache.fetch(keys, lambda missing_indices: _compute_feature_bytes(source, x[missing_indices]))
        features = torch.frombuffer(bytearray().join(rows), dtype=torch.float32).view(len(x), -1)
        return _normalize_features(features).to(x.device)

    def list_export_stages(self) -> list[Callable[[Tensor], Tensor]]:
        preprocess, network = _load_cached_model(self.source)
        network.cpu()
        return [create_traceable_transform(preprocess), lambda pixels: _normalize_features(network(pixels).float())]


class FrozenMapEncoder(FrozenEncoder):
    """Computes a frozen model's feature maps, of shape `item feature height width`. They are too large to cache."""

    @torch.no_grad()
    def preprocess(self, x: Tensor) -> Tensor:
        transform, network = _load_cached_model(self.source)
        network = network.to(x.device)
        return torch.cat([hubs.compute_feature_maps(transform, network, batch) for batch in x.split(_BATCH_SIZE)])

    def list_export_stages(self) -> list[Callable[[Tensor], Tensor]]:
        raise UsageError("A pretrained model's feature maps cannot be exported. Store the predictor with --save.")


class ModelPreprocessor(Preprocessor):
    """Applies a pretrained model's own tokenizer or image transform."""

    def __init__(self, preprocess: hubs.Preprocess) -> None:
        super().__init__()
        self._preprocess = preprocess

    def preprocess(self, x: Tensor) -> Tensor:
        return self._preprocess(x)

    def list_export_stages(self) -> list[Callable[[Tensor], Tensor]]:
        return [create_traceable_transform(self._preprocess)]


class TrainableCopy(nn.Module):
    """A trainable copy of a pretrained network, which stays in evaluation mode.

    It therefore starts with the frozen model's features, has no dropout, and keeps its batch norm statistics.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = deepcopy(network).requires_grad_(True)
        freeze_running_statistics(self.network, include_trainable=True)

    def train(self, mode: bool = True) -> Self:
        """Set this module's flag only, so that the pretrained network stays in evaluation mode."""
        self.training = mode
        return self

    def forward(self, x: Tensor) -> Tensor:
        return _normalize_features(self.network(x))


class FineTunedEncoder(VersionedFeatures):
    """A pretrained model whose weights are trained. Child `0` preprocesses inputs, and child `1` is the network."""

    def __init__(self, source: hubs.ModelSource) -> None:
        super().__init__()
        self._source = source
        self._build_children()

    def _build_children(self) -> None:
        preprocess, network = _load_cached_model(self._source)
        self.add_module("0", ModelPreprocessor(preprocess))
        self.add_module("1", TrainableCopy(network))

    def select_version(self, version: int) -> None:
        """Rebuild the model as feature version `version` of a stored run computes it, keeping the parameter objects."""
        if version != self._source.version:
            tensors = self.get_submodule("1").state_dict(keep_vars=True)
            self._source = self._source._replace(version=version)
            self._build_children()
            # An optimizer may already hold these parameters.
            self.get_submodule("1").to(self.feature_version.device).load_state_dict(tensors, strict=False, assign=True)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the trainable network, child `1`, to inputs that child `0` has already preprocessed."""
        return self.get_submodule("1")(x)


class ResidualAdapter(nn.Module):
    """A residual bottleneck of 64 units that starts as the identity. It gives a frozen backbone weights to adapt."""

    has_safe_kernels = True

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.down = nn.Linear(feature_count, _ADAPTER_WIDTH)
        self.up = nn.Linear(_ADAPTER_WIDTH, feature_count, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.up(self.down(x).tanh())


def _validate_input_space(space: Space[Any], backbone: str) -> None:
    if isinstance(space, Text):
        return
    if not is_image(space) or space.shape[0] not in (1, 3):
        raise UsageError(
            f"{backbone} takes text, or grey or colour images, but the inputs are {describe_space(space)}."
        )
    if space.low.min() < 0 or space.high.max() > 1:
        raise UsageError(f"{backbone} does its own preprocessing, so give it images from 0 to 1, not normalised.")


def create_pretrained_encoder(space: Space[Any], backbone: str, finetune: bool) -> nn.Module:
    """Create an encoder from inputs of shape `item ...` to features of shape `item feature`.

    Args:
        space: The space of the inputs: text, or images with 1 or 3 channels and values from 0 to 1.
        backbone: The model, as `hf:NAME`, `timm:NAME` or `torchvision:NAME`.
        finetune: Whether its weights are trained. Otherwise its features are cached.

    Raises:
        UsageError: If the model does not take `space`, or cannot be loaded.
    """
    _validate_input_space(space, backbone)
    source = hubs.resolve_source(backbone, isinstance(space, Text))._replace(version=get_initial_version())
    return FineTunedEncoder(source) if finetune else FrozenEncoder(backbone, source)


def create_feature_map_encoder(space: Space[Any], backbone: str) -> nn.Module:
    """Create a frozen encoder from images to feature maps of shape `item feature height width`.

    The arguments are those of `create_pretrained_encoder`.
    """
    _validate_input_space(space, backbone)
    if backbone.startswith("torchvision:"):
        raise UsageError(
            f"{backbone} gives no map of features. Use a model of hf: or timm:, such as hf:facebook/dinov2-small."
        )
    return FrozenMapEncoder(backbone, hubs.resolve_source(backbone, text=False))
