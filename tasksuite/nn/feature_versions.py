"""Lets a stored run keep the features that it was trained on, after a backbone's computation is corrected."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

FEATURE_VERSION = 2
_initial_version = ContextVar("initial_feature_version", default=FEATURE_VERSION)


def get_initial_version() -> int:
    """Return the feature version with which a backbone is built.

    The feature version numbers the revisions of how a backbone computes its features, so that an old run keeps its own.
    """
    return _initial_version.get()


@contextmanager
def use_stored_version(weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Within the block, build backbones with the feature version of `weights`, on which their width may depend."""
    versions = [int(tensor) for name, tensor in weights.items() if name.endswith("feature_version")]
    token = _initial_version.set(max(versions, default=1))
    try:
        yield
    finally:
        _initial_version.reset(token)


class VersionedFeatures(nn.Module):
    """A module whose state dict holds the version of its feature computation.

    A state dict from a run of storage format 1 has no such entry, and is loaded as version 1.
    """

    feature_version: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("feature_version", torch.tensor(get_initial_version()))
        self.register_load_state_dict_pre_hook(_load_version)

    def select_version(self, version: int) -> None:
        """Switch to revision `version` of the module's feature computation, which a stored run was trained with.

        It is called before any entry of the module or its children is loaded from that run's state dict.
        """


def _load_version(module: VersionedFeatures, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Before a state dict is loaded, pass its `feature_version` to `module`. A missing entry is set to 1."""
    version = state_dict.setdefault(f"{prefix}feature_version", torch.tensor(1))
    module.select_version(int(version))
