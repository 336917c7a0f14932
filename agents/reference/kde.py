"""Kernel density estimation, with a few hyperparameters that are learned by meta-training."""

import torch
from torch import Tensor, nn

from tasksuite.agents.reference.evidence_recorder import EvidenceRecorder
from tasksuite.core.rng import Stream
from tasksuite.predictions import Categorical, Mixture, Prediction, prediction_dataclass, sample_component
from tasksuite.protocol import Evidence, Query, Spec
from tasksuite.protocol.learner import Requirements
from tasksuite.protocol.pixels import Pixels
from tasksuite.spaces import Points


class KDE(EvidenceRecorder):
    """Kernel density estimate: a mixture of one kernel per example and one learned background component.

    For points, the kernel is Gaussian. Its bandwidth is proportional to a power of the number of examples times a
    power of their standard deviation. For images, each pixel's level is drawn from a blurred copy of the example or,
    with a learned probability, from the background.
    """

    requirements = Requirements("examples to generate", targets=Pixels | Points)

    def __init__(self, spec: Spec, options: EvidenceRecorder.Options) -> None:
        super().__init__(spec, options)
        space = spec.targets
        # The intercept, and the slope in log(example_count), of the background's mixture logit.
        self.background_logit_coefficients = nn.Parameter(torch.tensor([-1.0, -1.0]))
        if isinstance(space, Pixels):
            self.log_blur_std = nn.Parameter(torch.zeros(()))
            self.pixel_noise_logit = nn.Parameter(torch.tensor(-1.0))
            # Logits, `height width channel level`.
            self.background = nn.Parameter(torch.zeros(*space.shape[1:], space.shape[0], space.levels))
        else:
            # The intercept, and the slopes in log(example_count) and log(std), of the log of the bandwidth.
            self.bandwidth_coefficients = nn.Parameter(torch.tensor([-0.5, -0.2, 0.5]))
            # The mean, and the log of the standard deviation.
            self.background = nn.Parameter(torch.zeros(2, *space.shape or ()))

    def predict(self, state: tuple[Evidence, ...], query: Query) -> Prediction:
        (support,) = state
        example_count = support.mask.sum(1, keepdim=True).clamp(min=1).to(self.background.dtype)
        log_count = example_count.log()
        background_logit = self.background_logit_coefficients[0] + self.background_logit_coefficients[1] * log_count
        logits = torch.cat([torch.where(support.mask, -log_count, -1e30), background_logit], 1)  # task component

        def expand_to_queries(field: Tensor) -> Tensor:
            return field[:, None].expand(-1, query.mask.shape[1], *field.shape[1:])

        space = self.spec.targets
        if isinstance(space, Pixels):
            level_log_probs = self._compute_pixel_components(support.y, space)
            return ImageMixture(space, expand_to_queries(logits), expand_to_queries(level_log_probs))
        means, stds = self._compute_gaussian_components(support.y, support.mask[..., None], example_count[..., None])
        return Mixture(expand_to_queries(logits), expand_to_queries(means), expand_to_queries(stds))

    def _compute_gaussian_components(self, y: Tensor, mask: Tensor, example_count: Tensor) -> tuple[Tensor, Tensor]:
        """Return the means and standard deviations, of shape `task component value`, ending with the background."""
        sample_mean = torch.where(mask, y, 0).sum(1, keepdim=True) / example_count
        sample_variance = torch.where(mask, y - sample_mean, 0).square().sum(1, keepdim=True) / example_count
        sample_std = (sample_variance + 0.01).sqrt()
        intercept, count_exponent, std_exponent = self.bandwidth_coefficients
        bandwidth = (intercept + count_exponent * example_count.log() + std_exponent * sample_std.log()).exp()
        background_mean = self.background[0].expand(len(y), 1, -1)
        background_std = self.background[1].exp().expand(len(y), 1, -1)
        return torch.cat([y, background_mean], 1), torch.cat([bandwidth.expand_as(y), background_std], 1)

    def _compute_blur_matrix(self, length: int) -> Tensor:
        """Return a `length x length` Gaussian filter whose rows sum to 1."""
        positions = torch.arange(length, device=self.log_blur_std.device)
        return (-0.5 * ((positions[:, None] - positions) / self.log_blur_std.exp()) ** 2).softmax(-1)

    def _compute_pixel_components(self, y: Tensor, space: Pixels) -> Tensor:
        """Return each mixture component's log-probability of each pixel level, for the support images `y`.

        The result has shape `task component height width channel level`. The last component is the background.
        """
        levels = torch.arange(space.levels, device=y.device)
        one_hot_levels = (y.movedim(2, -1)[..., None] == levels).to(self.background.dtype)
        row_blur = self._compute_blur_matrix(space.shape[1])
        column_blur = self._compute_blur_matrix(space.shape[2])
        blurred_probs = torch.einsum("rh,tihwcl,qw->tirqcl", row_blur, one_hot_levels, column_blur)
        background_probs = self.background.softmax(-1).expand(len(y), 1, *self.background.shape)
        kernel_probs = blurred_probs.lerp(background_probs, self.pixel_noise_logit.sigmoid())
        return torch.cat([kernel_probs, background_probs], 1).log()


@prediction_dataclass
class ImageMixture:
    """A mixture over images. Within a component, all pixels and channels are independent."""

    space: Pixels
    logits: Tensor  # task item component
    level_log_probs: Tensor  # task item component height width channel level

    def log_prob(self, y: Tensor) -> Tensor:
        levels = y.movedim(2, -1)[:, :, None, ..., None].long()
        component_log_probs = self.level_log_probs.take_along_dim(levels, -1).flatten(3).sum(-1)
        return (self.logits.log_softmax(-1) + component_log_probs).logsumexp(-1)

    def _select_component(self, component_indices: Tensor) -> Categorical:
        """Return the selected components' pixel distributions, of shape `task item (height width channel) level`."""
        indices = component_indices.view(*component_indices.shape, 1, 1, 1, 1, 1)
        return Categorical(self.level_log_probs.take_along_dim(indices, 2).flatten(2, -2))

    def _to_image(self, levels: Tensor) -> Tensor:
        """Reshape `levels` from `task item (height width channel)` to uint8 `task item channel height width`."""
        return levels.unflatten(2, self.level_log_probs.shape[3:-1]).movedim(-1, 2).to(torch.uint8)

    def point(self) -> Tensor:
        return self._to_image(self._select_component(self.logits.argmax(-1)).point())

    def sample(self, stream: Stream) -> Tensor:
        component = self._select_component(sample_component(self.logits, stream))
        return self._to_image(component.sample(stream.each(component.logits.shape[2])))
