"""Attentive neural processes (Kim et al. 2019)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn

from tasksuite.agents.networks.encoders import EncoderOptions, create_encoder
from tasksuite.agents.networks.heads import NETWORK_REQUIREMENTS, HeadContext, HeadShape, head_for
from tasksuite.agents.networks.layers import concatenate_broadcast, create_mlp
from tasksuite.core.errors import UsageError
from tasksuite.core.option_usage import Unused, Usage
from tasksuite.core.rng import Stream
from tasksuite.options import Count, Natural
from tasksuite.predictions import Normal, Prediction, compute_weighted_nll, mix_predictions
from tasksuite.protocol import Evidence, Key, Learner, PackedRounds, Query, Spec, concatenate_items
from tasksuite.protocol.learner import Requirements
from tasksuite.protocol.pixels import Pixels
from tasksuite.spaces import is_generative


class ANPState(NamedTuple):
    seeds: Tensor  # task
    support: Evidence | None = None  # the paper's context set


class ANP(Learner[ANPState]):
    """Attentive neural process: cross-attention to the support, plus a global latent variable (Kim et al. 2019).

    Training maximises the paper's evidence lower bound, in which the latent's posterior also sees the queries' targets.
    Evaluation samples the latent from the support alone, and predicts the uniform mixture over the samples. If the
    targets are neither classes nor real values, it uses only the first sample.

    Departures from the paper:

    - There is no self-attention within the support.
    - Keys and queries share one projection, so attention starts by matching similar inputs.

    Raises:
        UsageError: If `options.width` is not a multiple of `options.heads`.
    """

    @dataclass(frozen=True)
    class Options(EncoderOptions):
        width: Count = 128
        """Size of the embeddings and hidden layers."""
        heads: Count = 4
        """Number of attention heads, which must divide `width`."""
        latent: Count = 32
        """Number of dimensions of the latent variable."""
        samples: Count = 16
        """Number of samples of the latent variable that a prediction averages over."""
        max_ways: Count = 64
        """Maximum number of ways, which is the number of outputs of the head."""
        mixture: Natural = 1
        """Number of Gaussian mixture components for real-valued targets. 0 fixes the variance."""

    requirements = (
        Requirements(
            "labelled inputs", feedback="labels", condition=lambda spec: not is_generative(spec.inputs, spec.feedback)
        )
        & Requirements("targets other than images", condition=lambda spec: not isinstance(spec.targets, Pixels))
        & NETWORK_REQUIREMENTS
    )
    input_adapters = ("encoder", "input_projection")
    output_adapters = ("head", "label_embedding")
    options: Options

    def __init__(self, spec: Spec, options: Options) -> None:
        width = options.width
        if width % options.heads:
            raise UsageError(f"learner.width must be a multiple of learner.heads={options.heads}; got {width}.")
        super().__init__(spec, options)
        self.encoder, feature_count = create_encoder(spec.inputs, options.backbone, options.finetune)
        self.input_projection = nn.Sequential(nn.Linear(feature_count, width), nn.LayerNorm(width))
        self.head = head_for(spec.targets, HeadShape(width, options.max_ways, options.mixture))
        self.max_ways = self.head.max_ways
        self.label_embedding = nn.Linear(self.head.size, width)
        self.deterministic_encoder = create_mlp(2 * width, width, width)
        self.latent_encoder = create_mlp(2 * width, width, width)
        self.key_projection = nn.Linear(width, width)
        self.latent_head = create_mlp(width + 1, width, 2 * options.latent)
        self.decoder = create_mlp(2 * width + options.latent, width, width)
        nn.init.orthogonal_(self.key_projection.weight)
        if self.max_ways:  # The head starts as the inverse of the label embedding.
            nn.init.orthogonal_(self.label_embedding.weight, gain=width**0.5)
            self.head.out.weight.data = self.label_embedding.weight.data.T * 8 / width

    def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
        yield self.head.find_unused_shape_options("max_ways", "mixture")

    def embed(self, x: Tensor) -> Tensor:
        return self.head.append_carried_inputs(self.input_projection(self.encoder(x)), x)

    def init(self, seeds: Tensor) -> ANPState:
        return ANPState(seeds)

    def observe(self, state: ANPState, evidence: Evidence) -> ANPState:
        support = evidence if state.support is None else concatenate_items([state.support, evidence])
        return state._replace(support=support)

    def _embed_support(self, state: ANPState) -> tuple[Tensor, Tensor, Tensor]:
        """Return the support's input embeddings and label embeddings, of shape `task item width`, and its mask."""
        support = state.support
        assert support is not None, "observe must be called first, even with empty evidence."
        x, carried_inputs = support.x.tensor_split([self.options.width], -1)
        head_context = HeadContext(support.ways, self.head.sample_slots(state.seeds), carried_inputs)
        return x, self.label_embedding(self.head.encode(support.y, head_context)), support.mask

    def infer_latent(self, state: ANPState) -> Normal:
        """Run the latent path: return the distribution of the latent given the support, of shape `task 1 latent`."""
        x, label_embeddings, mask = self._embed_support(state)
        item_count = mask.sum(1)[:, None, None].to(x.dtype)
        encodings = self.latent_encoder(concatenate_broadcast(x, label_embeddings))
        mean_encoding = torch.where(mask[..., None], encodings, 0).sum(1, keepdim=True) / item_count.clamp(min=1)
        mean, raw_std = self.latent_head(concatenate_broadcast(mean_encoding, (1 + item_count).rsqrt())).chunk(2, -1)
        return Normal(mean, 0.1 + 0.9 * raw_std.sigmoid())

    def _attend_to_support(self, state: ANPState, query_x: Tensor) -> Tensor:
        """Run the deterministic path: attend from each query to the support. Returns shape `task query width`."""
        x, label_embeddings, mask = self._embed_support(state)
        keys = self.key_projection(x)
        values = label_embeddings + self.deterministic_encoder(concatenate_broadcast(x, label_embeddings))
        # A zero key and value, which are never masked, define the attention when the support is empty.
        keys = nn.functional.pad(keys, (0, 0, 1, 0))
        values = nn.functional.pad(values, (0, 0, 1, 0))
        attention_mask = nn.functional.pad(mask, (1, 0), value=True)[:, None, None]

        def split_heads(features: Tensor) -> Tensor:
            return rearrange(features, "task item (head d) -> task head item d", head=self.options.heads)

        attended = nn.functional.scaled_dot_product_attention(
            split_heads(self.key_projection(query_x)), split_heads(keys), split_heads(values), attention_mask
        )
        return rearrange(attended, "task head query d -> task query (head d)")

    def decode_latents(self, state: ANPState, query: Query, latents: Tensor) -> list[Prediction]:
        """Return one prediction for each sample in `latents`, of shape `task sample latent`."""
        query_x, carried_inputs = query.x.tensor_split([self.options.width], -1)
        representations = self._attend_to_support(state, query_x)
        head_context = HeadContext(query.ways, self.head.sample_slots(state.seeds), carried_inputs)
        predictions = []
        for latent in latents.split(1, 1):
            features = representations + self.decoder(concatenate_broadcast(representations, query_x, latent))
            predictions.append(self.head(features, head_context))
        return predictions

    def predict(self, state: ANPState, query: Query) -> Prediction:
        latents = self.infer_latent(state).sample(Stream.of("latent", state.seeds).each(self.options.samples))
        return mix_predictions(self.decode_latents(state, query, latents))

    def training_loss(self, seeds: Tensor, rounds: PackedRounds, key: Key) -> Tensor:
        """Return each task's negative evidence lower bound, divided by its number of queries."""
        state = self.init(seeds)
        negative_elbo = seeds * 0.0
        targets_by_round = key.y.split(rounds.query_lengths, 1)
        for (evidence, query), targets in zip(rounds.unpack_rounds(), targets_by_round, strict=True):
            state = self.observe(state, evidence)
            state_with_targets = self.observe(state, Evidence.labelled(query.x, targets, query.mask, query.ways))
            prior = self.infer_latent(state)
            posterior = self.infer_latent(state_with_targets)
            (prediction,) = self.decode_latents(state, query, posterior.sample(Stream.of("latent", seeds).each(1)))
            nll = compute_weighted_nll(prediction, targets, query.mask, query.mask)
            negative_elbo = negative_elbo + nll + posterior.compute_kl_divergence(prior)[:, 0]
        return negative_elbo / rounds.query.mask.sum(1).clamp(min=1)
