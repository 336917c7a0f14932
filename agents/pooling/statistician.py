"""The neural statistician (Edwards and Storkey 2017).

In the shapes below, `...` is empty except for images, whose latent variables are coarse maps with two spatial axes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

import torch
from torch import Tensor, nn

from tasksuite.agents.networks.heads import HeadContext
from tasksuite.agents.networks.layers import concatenate_broadcast, create_mlp
from tasksuite.agents.pooling.cnp import CNP, CNPState
from tasksuite.core.option_usage import TRAINING_ONLY, Unused, Usage
from tasksuite.core.rng import Stream
from tasksuite.options import Count, NonNegative
from tasksuite.predictions import Normal, Prediction, prediction_dataclass
from tasksuite.protocol import Query, Spec
from tasksuite.protocol.learner import Requirements
from tasksuite.spaces import is_generative


def _create_normal(parameters: Tensor) -> Normal:
    """Read the first half of the last axis as means, and the second as standard deviations before a softplus."""
    mean, raw_std = parameters.chunk(2, -1)
    return Normal(mean, nn.functional.softplus(raw_std) + 1e-3)


def _compute_kl_divergence(q: Normal, p: Normal) -> Tensor:
    """Return KL(q || p), of shape `task item`, summed over all further axes."""
    log_std_ratio = (p.scale / q.scale).log()
    terms = log_std_ratio + (q.scale.square() + (q.mean - p.mean).square()) / (2 * p.scale.square()) - 0.5
    return terms.flatten(2).sum(-1)


def _sample_noise(stream: Stream, shape: tuple[int, ...]) -> Tensor:
    """Return standard normal noise of `shape` for each key of `stream`."""
    return stream.each(prod(shape)).normal().float().unflatten(-1, shape)


class NeuralStatistician(CNP):
    """Neural statistician: a variational autoencoder of sets (Edwards and Storkey 2017).

    A set has a latent context, inferred from the mean of its encodings, and each example has a latent variable of its
    own. A query is scored by its evidence lower bound under one sample of the context given the support, so the
    reported `nll` is an upper bound.

    Departures from the paper:

    - The observation decoder is that of `cnp`, which for images is autoregressive. An image's latents are coarse maps.
    - Each example has one stochastic layer.
    - Training reconstructs the queries, which play the role of the examples dropped before pooling. The loss of each
      includes `1 / members` of the context's KL divergence above `free` nats. Without these free nats, the posterior of
      an image's context collapses before the decoder learns to use it.
    """

    @dataclass(frozen=True)
    class Options(CNP.Options):
        context: Count = 16
        """Number of dimensions of a set's latent context; for images, per cell of the latent map."""
        latent: Count = 2
        """Number of dimensions of an example's latent variable; for images, per cell of the latent map."""
        members: Count = 20
        """Nominal set size in training. Each query's loss has `1 / members` of the KL divergence of the context."""
        free: NonNegative = 0.0
        """Free bits, in nats: the amount of the context's KL divergence that training does not penalise."""

    requirements = (
        Requirements("examples to generate", condition=lambda spec: is_generative(spec.inputs, spec.feedback))
        & CNP.requirements
    )
    traits = replace(CNP.traits, has_bounded_log_prob=True)
    options: Options

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec, options)
        width = options.width
        self.statistic_network = create_mlp(width + 1, width, 2 * options.context)  # q(context | support)
        self.context_projection = nn.Linear(options.context, width)
        self.latent_decoder = nn.Linear(width, 2 * options.latent)  # p(latent | context)
        self.inference_network = create_mlp(2 * width, width, 2 * options.latent)  # q(latent | context, example)
        self.latent_projection = nn.Linear(options.latent, width)
        self.statistic_skip = nn.Linear(width, 2 * options.context)
        # A small initial variance: the decoder never learns to use a context that starts as pure noise.
        nn.init.constant_(self.statistic_skip.bias[options.context :], -2.0)

    def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
        if not usage.is_training:
            yield Unused("members", "free", reason=TRAINING_ONLY)

    def predict(self, state: CNPState, query: Query) -> Prediction:
        representation, uncertainty = self.compute_representation(state)
        context_posterior = _create_normal(
            self.statistic_skip(representation)
            + self.statistic_network(concatenate_broadcast(representation, uncertainty))
        )
        stream = Stream.of("statistician", state.seeds[:, None])
        context_noise = _sample_noise(stream, context_posterior.mean.shape[2:])
        context = context_posterior.mean + context_posterior.scale * context_noise
        features = self.decode_queries(self.context_projection(context), torch.zeros_like(uncertainty), query)

        context_prior = Normal(context.new_zeros(()), context.new_ones(()))
        excess_kl = (_compute_kl_divergence(context_posterior, context_prior) - self.options.free).relu()
        context_penalty = excess_kl * self.training / self.options.members
        latent_noise = _sample_noise(stream.fork("own"), (*features.shape[2:-1], self.options.latent))
        return EvidenceLowerBound(
            self, features, latent_noise.expand(*features.shape[:-1], -1), context_penalty.expand(query.mask.shape)
        )


@prediction_dataclass
class EvidenceLowerBound:
    """A prediction whose `log_prob` is, in expectation, a lower bound. `sample` draws from the model itself."""

    learner: NeuralStatistician
    features: Tensor  # task item ... feature; computed from the sampled context
    latent_noise: Tensor  # task item ... latent; for the reparameterised sample in `log_prob`
    context_penalty: Tensor  # task item; each query's part of the context's KL divergence, and 0 in evaluation

    def _create_head_context(self) -> HeadContext:
        return HeadContext(ways=self.context_penalty[:, :0] > 0)  # A generative task has no ways.

    def _compute_latent_prior(self) -> Normal:
        return _create_normal(self.learner.latent_decoder(self.features))

    def _decode_latent(self, distribution: Normal, noise: Tensor | float) -> Prediction:
        """Return the distribution of an example, given the reparameterised latent `mean + scale * noise`."""
        latent = distribution.mean + distribution.scale * noise
        return self.learner.head(self.features + self.learner.latent_projection(latent), self._create_head_context())

    def log_prob(self, y: Tensor) -> Tensor:
        learner = self.learner
        target_embeddings = learner.label_embedding(learner.head.encode(y, self._create_head_context()))
        posterior = _create_normal(learner.inference_network(concatenate_broadcast(self.features, target_embeddings)))
        log_likelihood = self._decode_latent(posterior, self.latent_noise).log_prob(y)
        return log_likelihood - _compute_kl_divergence(posterior, self._compute_latent_prior()) - self.context_penalty

    def point(self) -> Tensor:
        return self._decode_latent(self._compute_latent_prior(), 0.0).point()

    def sample(self, stream: Stream) -> Tensor:
        noise = _sample_noise(stream.fork("latent"), self.latent_noise.shape[2:])
        return self._decode_latent(self._compute_latent_prior(), noise).sample(stream)
