"""LEO: latent embedding optimization."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn
from torch.nn import functional

from tasksuite.agents.few_shot import FewShot
from tasksuite.agents.metric.distances import map_pairs
from tasksuite.agents.networks.encoders import EncoderOptions
from tasksuite.agents.networks.layers import create_mlp
from tasksuite.core.errors import UsageError
from tasksuite.core.option_usage import TRAINING_ONLY, Unused, Usage
from tasksuite.core.rng import Stream
from tasksuite.options import Count, Natural, NonNegative, Positive
from tasksuite.predictions import Categorical, Normal, Prediction, compute_masked_mean, concatenate_predictions
from tasksuite.protocol import Evidence, Key, PackedRounds, Query, Spec
from tasksuite.protocol.runner import map_tensors
from tasksuite.spaces import Choice

_HIDDEN_SIZE = 40  # of a generated regression network
_MAX_GRADIENT_NORM = 10


class LEOSolution(NamedTuple):
    """The adapted model of each task. There is one latent code for each way, or one for a regression task."""

    initial_codes: Tensor  # task code latent, from the encoder
    codes: Tensor  # task code latent, after the latent steps
    weights: Tensor  # task code weight, after the weight steps
    penalty: Tensor  # task: the KL and encoder regularisers


def _run_gradient_descent(
    variables: Tensor, step_count: int, learning_rates: Tensor, compute_loss: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return `variables`, of shape `task code entry`, after `step_count` gradient steps on each task's loss.

    The steps are differentiable unless gradients are disabled.
    """
    create_graph = torch.is_grad_enabled()
    for _ in range(step_count):
        with torch.enable_grad():
            inputs = variables if create_graph and variables.requires_grad else variables.detach().requires_grad_()
            # Tasks are independent, so the gradient of their summed loss is each task's gradient.
            (gradient,) = torch.autograd.grad(compute_loss(inputs).sum(), inputs, create_graph=create_graph)
        # Without this soft clipping, one outlier can make a generated network diverge.
        clipping_divisor = (gradient.square().sum((1, 2), keepdim=True) / _MAX_GRADIENT_NORM**2 + 1).sqrt()
        variables = variables - learning_rates * gradient / clipping_divisor
    return variables


class LEO(FewShot):
    """Encodes the support as a latent code, adapts it by gradient descent, and decodes weights (Rusu et al. 2019).

    The weights are a linear classifier, or a three-layer network for regression, and are then fine-tuned. As in the
    authors' code, it samples in training and uses the means at evaluation, unless `draws` is set.

    Departures from the paper: the relation network's output is added to each item's code; the standard deviation of
    the decoded weights is learned but independent of the code; the norm of an inner gradient is softly clipped to 10;
    there is no dropout; and weight decay is left to the optimizer.

    The paper's loss scores one sample, which favours an average of all the functions that fit the support. With more
    `samples`, the loss scores their mixture, as in Burda et al. (2016), so each sample can represent one function.
    """

    @dataclass(frozen=True)
    class Options(EncoderOptions):
        latent: Count = 64
        """The size of a latent code."""
        relation: bool = True
        """Whether the encoder applies a relation network to every pair of support examples."""
        stochastic: bool = True
        """Whether codes and weights are sampled in training, instead of taken at their means."""
        draws: bool = False
        """Whether codes and weights are sampled at evaluation too. With one training sample, each is an average of
        all the functions that fit the support."""
        samples: Count = 1
        """The number of samples of each task in the importance-weighted training loss. With several, each
        sample can represent one of the functions that fit the support."""
        latent_steps: Natural = 3
        """The number of gradient steps on the latent code."""
        weight_steps: Natural = 2
        """The number of fine-tuning steps on the decoded weights."""
        latent_lr: Positive = 0.3
        """The initial learning rate of the latent steps. It is meta-learned for each entry."""
        weight_lr: Positive = 0.003
        """The initial learning rate of the fine-tuning steps. It is meta-learned for each entry."""
        kl: NonNegative = 1e-3
        """The weight of the KL divergence of the code's distribution from a standard normal."""
        anchor: NonNegative = 1e-3
        """The weight of the encoder penalty: the squared distance between the initial and the adapted code."""
        orthogonality: NonNegative = 0.1
        """The weight of the penalty on correlations between the decoder's columns."""

    options: Options
    targets = (Choice, Box)
    traits = replace(FewShot.traits, is_compilable=False)  # It calls autograd within the forward pass.

    def __init__(self, spec: Spec, options: Options) -> None:
        if not options.stochastic and (options.draws or options.samples > 1):
            raise UsageError(
                "With learner.stochastic=false every draw is the same. Leave out learner.draws and learner.samples."
            )
        super().__init__(spec, options)
        latent_size = options.latent
        self._is_regression = isinstance(spec.targets, Box)
        self._layer_shapes: list[tuple[int, int]] = []  # of the generated network; the last input of each is the bias
        self.item: nn.Module  # the encoder of one example
        if isinstance(spec.targets, Box):
            target_size = spec.targets.shape[0]
            layer_sizes = (self.feature_count, _HIDDEN_SIZE, _HIDDEN_SIZE, target_size)
            self._layer_shapes = [(input_size + 1, output_size) for input_size, output_size in pairwise(layer_sizes)]
            weight_count = sum(map(math.prod, self._layer_shapes))
            self.item = create_mlp(self.feature_count + target_size, 2 * latent_size, latent_size)
        else:
            weight_count = self.feature_count
            self.item = nn.Linear(self.feature_count, latent_size)
        self.pair = create_mlp(2 * latent_size, 2 * latent_size, 2 * latent_size)  # the relation network
        self.decoder = nn.Linear(latent_size, weight_count, bias=self._is_regression)
        self.log_noise = nn.Parameter(torch.full((weight_count,), -4.0))
        self.latent_gains = nn.Parameter(torch.ones(latent_size))  # multipliers of the learning rates
        self.weight_gains = nn.Parameter(torch.ones(weight_count))
        if isinstance(self.item, nn.Linear):
            # The decoder starts as the encoder's inverse, so a class's weights start near its mean embedding.
            self.decoder.weight.data = nn.init.orthogonal_(self.item.weight).data.T.clone()
        else:
            nn.init.normal_(self.decoder.bias)

    def _encode_support(self, support: Evidence) -> Normal:
        """Return the distribution of the initial codes, of shape `task code latent`."""
        item_codes = self.item(torch.cat([support.x, support.y], -1) if self._is_regression else support.x)
        item_weights = (support.mask / support.mask.sum(1, keepdim=True).clamp(min=1)).to(item_codes.dtype)

        def average_relations(first_codes: Tensor, second_codes: Tensor) -> Tensor:
            relations = self.pair(torch.cat(torch.broadcast_tensors(first_codes, second_codes), -1))
            return (relations * item_weights[:, None, :, None]).sum(2)

        if self.options.relation:
            residuals = map_pairs(average_relations, item_codes, item_codes)
        else:
            residuals = self.pair(item_codes.repeat(1, 1, 2))
        item_parameters = residuals + functional.pad(item_codes, (0, item_codes.shape[-1]))
        membership = (item_weights[..., None] if self._is_regression else support.one_hot()).mT  # task code item
        membership = membership / membership.sum(-1, keepdim=True).clamp(min=1e-9)
        mean, raw_std = (membership @ item_parameters).chunk(2, -1)
        return Normal(mean, functional.softplus(raw_std - 2) + 1e-4)

    def _predict_with_weights(self, weights: Tensor, x: Tensor, ways: Tensor) -> Prediction:
        if not self._is_regression:
            return Categorical.among(x @ weights.mT / self.feature_count**0.5, ways)
        layer_weights = weights[:, 0].split(list(map(math.prod, self._layer_shapes)), -1)
        for index, (flat_weight, shape) in enumerate(zip(layer_weights, self._layer_shapes, strict=True)):
            if index > 0:
                x = x.relu()
            x = functional.pad(x, (0, 1), value=1.0) @ flat_weight.unflatten(-1, shape) / shape[0] ** 0.5
        return Normal.around(x)

    def adapt_with_seeds(self, support: Evidence, seeds: Tensor) -> LEOSolution:
        options = self.options
        code_distribution = self._encode_support(support)
        initial_codes = code_distribution.mean
        weight_noise: Tensor | float = 0.0
        if options.draws or (options.stochastic and self.training):
            stream = Stream.of("leo", seeds).each(initial_codes.shape[1])
            initial_codes = code_distribution.sample(stream)
            noise_distribution = Normal(initial_codes.new_zeros(len(self.log_noise)), self.log_noise.exp())
            weight_noise = noise_distribution.sample(stream.fork("w"))

        def decode_weights(codes: Tensor) -> Tensor:
            return self.decoder(codes) + weight_noise

        def compute_support_loss(weights: Tensor) -> Tensor:
            prediction = self._predict_with_weights(weights, support.x, support.ways)
            return compute_masked_mean(-prediction.log_prob(support.y), support.mask)

        def compute_code_loss(codes: Tensor) -> Tensor:
            return compute_support_loss(decode_weights(codes))

        latent_rates = options.latent_lr * self.latent_gains
        codes = _run_gradient_descent(initial_codes, options.latent_steps, latent_rates, compute_code_loss)
        weight_rates = options.weight_lr * self.weight_gains
        weights = _run_gradient_descent(decode_weights(codes), options.weight_steps, weight_rates, compute_support_loss)

        prior = Normal(torch.zeros_like(code_distribution.mean), torch.ones_like(code_distribution.scale))
        kl_weight = options.kl if options.stochastic else 0.0
        encoder_penalties = options.anchor * (initial_codes - codes.detach()).square().sum(-1)
        code_penalties = kl_weight * code_distribution.compute_kl_divergence(prior) + encoder_penalties
        penalty = code_penalties[:, 0] if self._is_regression else compute_masked_mean(code_penalties, support.ways)
        return LEOSolution(initial_codes, codes, weights, penalty / options.latent)

    def answer(self, adapted: LEOSolution, query: Query) -> Prediction:
        return self._predict_with_weights(adapted.weights, query.x, query.ways)

    def _compute_orthogonality_penalty(self) -> Tensor:
        columns = functional.normalize(self.decoder.weight, dim=0)
        return (columns.T @ columns - torch.eye(self.options.latent, device=columns.device)).square().mean()

    def training_loss(self, seeds: Tensor, rounds: PackedRounds, key: Key) -> Tensor:
        sample_count = self.options.samples
        query_counts = rounds.query.mask.sum(1).clamp(min=1)
        if sample_count > 1:  # Each sample becomes a task of its own.
            seeds = Stream(seeds).each(sample_count).keys.flatten()
            rounds, key = map_tensors(lambda tensor: tensor.repeat_interleave(sample_count, 0), (rounds, key))
        state = self.init(seeds)
        predictions = []
        penalties = []
        for evidence, query in rounds.unpack_rounds():
            state = self.observe(state, evidence)
            predictions.append(self.predict(state, query))
            penalties.append(state.adapted.penalty)
        mean_log_probs = compute_masked_mean(concatenate_predictions(predictions).log_prob(key.y), rounds.query.mask)
        log_likelihoods = mean_log_probs.view(-1, sample_count) * query_counts[:, None]  # task sample
        mixture_nll = (math.log(sample_count) - log_likelihoods.logsumexp(1)) / query_counts
        penalty = torch.stack(penalties).mean(0).view(-1, sample_count).mean(1)
        return mixture_nll + penalty + self.options.orthogonality * self._compute_orthogonality_penalty()

    def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
        if not usage.is_training:
            yield Unused("stochastic", "samples", "kl", "anchor", "orthogonality", reason=TRAINING_ONLY)
        if not self.options.stochastic:
            yield Unused("kl", reason="learner.stochastic is false")
        if not self.options.latent_steps:
            yield Unused("latent_lr", "anchor", reason="learner.latent_steps is 0")
        if not self.options.weight_steps:
            yield Unused("weight_lr", reason="learner.weight_steps is 0")
