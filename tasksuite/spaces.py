"""Input and target spaces that extend those of Gymnasium, and functions on spaces and their elements."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Space
from torch import Tensor

NO_INPUT = Discrete(1)  # The input space of a family whose examples have only targets.
MAX_TEXT_BYTES = 8192  # Longer texts are truncated.


class Choice(Space[np.int64]):
    """The index of a class or an arm.

    Unlike `Discrete` it has no size, because each episode sets its own number of ways. An index has no meaning outside
    its episode.
    """

    def __init__(self) -> None:
        super().__init__(shape=(), dtype=np.int64)

    def contains(self, x: Any) -> bool:
        return isinstance(x, int | np.integer) and bool(x >= 0)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)

    def __hash__(self) -> int:
        return hash(Choice)

    def __repr__(self) -> str:
        return "Choice()"


class Verdict(Choice):
    """A binary label, 0 for no and 1 for yes, whose meaning is the same in every task.

    Args:
        no: The display name of label 0.
        yes: The display name of label 1.
    """

    def __init__(self, no: str = "no", yes: str = "yes") -> None:
        """Create the space of a binary label, with `no` and `yes` as the display names of labels 0 and 1."""
        super().__init__()
        self.names = no, yes

    def contains(self, x: Any) -> bool:
        """Return whether `x` is one of the two binary labels: 0 for no, or 1 for yes."""
        return super().contains(x) and bool(x < 2)

    def __repr__(self) -> str:
        return "Verdict()"


class Text(Space[np.ndarray]):
    """UTF-8 bytes, padded with zeros. All `Text` spaces are equal, because text encoders accept any length.

    Args:
        length: The number of bytes in an element, including padding.
    """

    def __init__(self, length: int = 1024) -> None:
        super().__init__(shape=(length,), dtype=np.int16)

    def contains(self, x: Any) -> bool:
        """Return whether `x` is a vector of byte values, from 0 to 255, of any length."""
        return bool(np.ndim(x) == 1 and np.min(x) >= 0 and np.max(x) < 256)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Text)

    def __hash__(self) -> int:
        return hash(Text)

    def __repr__(self) -> str:
        return "Text()"


class Scaled(Box):
    """Standardized values: learners receive `(value - mean) / scale`, and metrics use the original units.

    Args:
        mean: The offset of each dimension.
        scale: The divisor of each dimension.
    """

    def __init__(self, mean: Sequence[float], scale: Sequence[float]) -> None:
        super().__init__(-np.inf, np.inf, (len(mean),), np.float32)
        self.mean = torch.tensor(mean, dtype=torch.float64)
        self.scale = torch.tensor(scale, dtype=torch.float64)

    def denormalize(self, y: Tensor) -> Tensor:
        """Convert standardized values, of shape `... value`, to the original units."""
        return y * self.scale.to(y.device) + self.mean.to(y.device)


class Controls(Box):
    """Continuous actions, normalized so that -1 and 1 are the limits of each. The environment clips larger values.

    Args:
        size: The number of action dimensions.
    """

    def __init__(self, size: int) -> None:
        super().__init__(-np.inf, np.inf, (size,), np.float32)


class Points(Box):
    """Real vectors for density estimation, which are scored only by their likelihood.

    Args:
        size: The number of dimensions.
    """

    def __init__(self, size: int) -> None:
        super().__init__(-np.inf, np.inf, (size,), np.float32)


def tokens(vocabulary: int, length: int) -> MultiDiscrete:
    """Return the space of sequences of `length` integers from 0 to `vocabulary - 1`."""
    return MultiDiscrete([vocabulary] * length)


def images(channels: int, size: int) -> Box:
    """Return the space of square images of shape `channels size size`, with values from 0 to 1."""
    return Box(0.0, 1.0, (channels, size, size))


def values(size: int = 1) -> Box:
    """Return the space of unbounded real vectors with `size` dimensions."""
    return Box(-np.inf, np.inf, (size,))


def is_image(space: Space[Any]) -> TypeGuard[Box]:
    """Return whether `space` is a `Box` of shape `channel height width`."""
    return isinstance(space, Box) and len(space.shape) == 3


def is_generative(inputs: Space[Any], feedback: str) -> bool:
    """Return whether a family with this input space and feedback is a density-estimation or generation task."""
    return feedback == "labels" and inputs == NO_INPUT


def describe_space(space: Space[Any]) -> str:
    """Return a short phrase for `space`, such as "1x28x28 images", for messages and tables."""
    if isinstance(space, Verdict):
        return " or ".join(reversed(space.names))
    if isinstance(space, Choice):
        return "ways"
    if isinstance(space, Text):
        return "text"
    if space == NO_INPUT:
        return "no input"
    if isinstance(space, MultiDiscrete):
        return f"{space.nvec.size} tokens"
    if not isinstance(space, Box):
        return str(space)
    if space.shape == (1,):
        return "one value"
    shape = "x".join(map(str, space.shape))
    return f"{shape} images" if is_image(space) else f"{shape} values"


def create_dummy_batch(space: Space[Any], count: int) -> Tensor:
    """Return `count` constant items with the shape and dtype of `space`, for inferring a network's output shape."""
    first_value = getattr(space, "start", 0)  # Only discrete spaces have `start`.
    batch = np.zeros((count, *(space.shape or ())), np.int64) + first_value
    return torch.from_numpy(batch.astype(space.dtype))


def encode_texts(texts: Sequence[str], length: int) -> Tensor:
    """Encode texts as elements of `Text`: int16 UTF-8 bytes of shape `item length`, truncated or padded with zeros."""
    rows = [text.replace("\0", "").encode(errors="replace")[:length].ljust(length, b"\0") for text in texts]
    byte_matrix = np.frombuffer(b"".join(rows), np.uint8).reshape(len(texts), length)
    return torch.from_numpy(byte_matrix.astype(np.int16))


def decode_texts(x: Tensor) -> list[str]:
    """Decode zero-padded UTF-8 bytes, of shape `item byte`, to strings. A character that was truncated is dropped."""
    return [row.tobytes().rstrip(b"\0").decode(errors="ignore") for row in x.to(torch.uint8).cpu().numpy()]


def to_channels_last(x: Tensor) -> Tensor:
    """Return images, of shape `item channel height width`, with channels-last strides.

    Unlike `contiguous(memory_format=...)`, it works under `vmap`, and also sets the strides of single-channel images.
    """
    permuted = x.movedim(1, -1)
    return permuted.reshape(-1).view(permuted.shape).movedim(-1, 1)


def orient_images(images: Tensor, orientation: int) -> Tensor:
    """Rotate images by `orientation % 4` quarter turns, after mirroring them if `orientation` is from 4 to 7."""
    if orientation > 3:
        images = images.flip(-1)
    return images.rot90(orientation % 4, (-2, -1))


def symlog(x: Tensor) -> Tensor:
    """Return `sign(x) * log(1 + |x|)`, which is nearly the identity for small values and compresses large ones."""
    return x.abs().log1p().copysign(x)
