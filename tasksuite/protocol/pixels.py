"""The target space of generated images."""

from math import prod

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tasksuite.core.rng import Stream
from tasksuite.protocol.metrics import NLL, Metric
from tasksuite.protocol.targets import Target

COLOUR_COMPONENT_COUNT = 4


class Pixels(Target):
    """Quantized images, whose values are integers from 0 to `levels - 1`.

    The distribution of a pixel is a mixture. Within a component the channels are independent categorical variables, so
    the likelihood is exact. `log_prob`, `point` and `draw` treat pixels as independent. An autoregressive head uses the
    per-pixel methods instead.

    Args:
        shape: The image's `(channels, height, width)`.
        levels: The number of intensity levels.

    Attributes:
        component_count: The number of mixture components, which is 1 for greyscale images.
        outputs_per_pixel: The number of network outputs that parameterize one pixel.
    """

    generation_recipe_section = "pictures"

    shape: tuple[int, int, int]

    def __init__(self, shape: tuple[int, ...], levels: int) -> None:
        channel_count = shape[0]
        self.levels = levels
        self.component_count = 1 if channel_count == 1 else COLOUR_COMPONENT_COUNT
        mixture_logit_count = self.component_count if self.component_count > 1 else 0
        self.outputs_per_pixel = self.component_count * channel_count * levels + mixture_logit_count
        super().__init__(shape, np.uint8, prod(shape[1:]) * self.outputs_per_pixel)

    def __repr__(self) -> str:
        return f"{'x'.join(map(str, self.shape))} images of {self.levels} levels"

    def quantize(self, x: Tensor) -> Tensor:
        """Round intensities from 0 to 1 to uint8 levels."""
        return (x * (self.levels - 1)).round().to(torch.uint8)

    def dequantize(self, y: Tensor) -> Tensor:
        """Convert levels to float intensities from 0 to 1."""
        return y.float() / (self.levels - 1)

    def _split_logits(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Split each pixel's network outputs into mixture logits and intensity-level logits.

        Their shapes are `... component` and `... component channel level`.
        """
        level_shape = (self.component_count, self.shape[0], self.levels)
        level_logit_count = prod(level_shape)
        return outputs[..., level_logit_count:], outputs[..., :level_logit_count].unflatten(-1, level_shape)

    def compute_pixel_log_prob(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Return the log-probability of each pixel of `y`, which has the shape `... channel`.

        `outputs` has the shape `... outputs_per_pixel`, and the result has the shape `...`.
        """
        mixture_logits, level_logits = self._split_logits(outputs)
        if self.levels == 2:  # A softmax over an axis of length 2 is slow.
            logit_differences = level_logits[..., 0] - level_logits[..., 1]
            channel_log_probs = -functional.softplus(logit_differences * (2.0 * y[..., None, :] - 1))
        else:
            channel_log_probs = level_logits.log_softmax(-1).take_along_dim(y[..., None, :, None].long(), -1)[..., 0]
        component_log_probs = channel_log_probs.sum(-1)
        if self.component_count == 1:
            return component_log_probs[..., 0]
        return (mixture_logits.log_softmax(-1) + component_log_probs).logsumexp(-1)

    def select_pixels(self, outputs: Tensor) -> Tensor:
        """Return the most likely levels of the most likely component, of shape `... channel`.

        With the result of `sample_noise` added to `outputs`, this samples from the distribution.
        """
        mixture_logits, level_logits = self._split_logits(outputs)
        best_levels = level_logits.argmax(-1)
        if self.component_count > 1:
            best_levels = best_levels.take_along_dim(mixture_logits.argmax(-1)[..., None, None], -2)
        return best_levels[..., 0, :].to(torch.uint8)

    def sample_noise(self, stream: Stream) -> Tensor:
        """Return Gumbel noise of shape `... height width outputs_per_pixel`, for a stream of shape `...`."""
        return stream.each(self.outputs).gumbel().float().unflatten(-1, (*self.shape[1:], self.outputs_per_pixel))

    def log_prob(self, outputs: Tensor, y: Tensor) -> Tensor:
        pixel_outputs = outputs.unflatten(-1, (*self.shape[1:], -1))
        return self.compute_pixel_log_prob(pixel_outputs, y.movedim(-3, -1)).sum((-2, -1))

    def point(self, outputs: Tensor) -> Tensor:
        return self.select_pixels(outputs.unflatten(-1, (*self.shape[1:], -1))).movedim(-1, -3)

    def draw(self, outputs: Tensor, stream: Stream) -> Tensor:
        return self.point(outputs + self.sample_noise(stream).flatten(-3))

    def metrics(self) -> tuple[Metric, ...]:
        pixel_count = prod(self.shape[1:])
        nll_per_pixel = Metric("nll_pixel", lambda prediction, key: NLL.score(prediction, key) / pixel_count, False)
        return NLL._replace(perfect=0.0), nll_per_pixel
