"""Conditional neural processes (Garnelo et al. 2018).

In the shapes below, `...` is empty except for images, whose embeddings are coarse maps with two spatial axes.
A verdict is a binary target, such as whether a user likes an item.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from tasksuite.agents.networks.encoders import create_encoder
from tasksuite.agents.networks.heads import NETWORK_REQUIREMENTS, HeadContext, HeadOptions, head_for
from tasksuite.agents.networks.layers import apply_to_concatenation, concatenate_broadcast, create_mlp
from tasksuite.core.errors import UsageError
from tasksuite.core.option_usage import Unused, Usage
from tasksuite.options import Count, Natural
from tasksuite.predictions import Prediction
from tasksuite.protocol import Evidence, Learner, Query, Spec, map_item_fields
from tasksuite.protocol.learner import Requirements
from tasksuite.spaces import NO_INPUT, Choice, Verdict, is_generative

SHRINKAGE_COUNT = 10  # With this many examples of the rarer verdict, the representation is shrunk by half.


class CNPState(NamedTuple):
    """Sums over the support set.

    If `options.sets` is `weights` or `biases`, the targets are binary, and the second axis has one entry per label.
    """

    seeds: Tensor  # task
    slots: Tensor  # task way; the head's output slot for each way
    encoding_sum: Tensor | float = 0.0  # task 1 ... feature
    item_count: Tensor | float = 0.0  # task 1 ... 1
    cue_moments: Tensor | float = 0.0  # the sum of `CueRegression.compute_moments`
    support_rounds: tuple[Evidence, ...] = ()  # filled only by subclasses that need the individual items


class CueRegression(nn.Module):
    """Regresses the label embeddings on each of several learned input features (cues), favouring the best fits.

    Each cue has its own univariate ridge regression. Like the rest of the CNP, it needs only sums over the support.
    """

    def __init__(self, width: int, cue_count: int) -> None:
        super().__init__()
        self.cue_projection = nn.Linear(width, cue_count)
        self.cue_prior = nn.Linear(width, cue_count)
        self.out = nn.Linear(width, width)
        self.sharpness = nn.Parameter(torch.full((cue_count,), 6.0))

    def compute_moments(self, x: Tensor, label_embeddings: Tensor, mask: Tensor) -> Tensor:
        """Return the sum over the valid items of the outer product of `[1, cues]` and `[cues, label_embedding]`.

        The cues are learned scalar features of `x`, on which the label embeddings are regressed.

        Args:
            x: Shape `task item feature`.
            label_embeddings: Shape `task item feature`.
            mask: Shape `task item 1`.

        Returns:
            Shape `task (1 + cue) (cue + feature)`.
        """
        cues = self.cue_projection(x).tanh()
        regressors = torch.where(mask, nn.functional.pad(cues, (1, 0), value=1.0), 0)
        return regressors.mT @ torch.cat([cues, label_embeddings], -1)

    def forward(self, moments: Tensor, representation: Tensor, query_x: Tensor) -> Tensor:
        """Return each query's correction to the support's representation, of shape `task query feature`.

        The correction is a weighted mean of univariate regressions of the label embedding, one on each learned scalar
        feature (cue).

        Args:
            moments: The result of `compute_moments`, divided by the number of items.
            representation: Shape `task 1 feature`, from which the prior over cues is computed.
            query_x: Shape `task query feature`.
        """
        cue_count = self.cue_projection.out_features
        cue_means = moments[:, :1, :cue_count]
        covariances = moments[:, 1:] - cue_means.mT * moments[:, :1]
        cue_covariances, cue_label_covariances = covariances.tensor_split([cue_count], -1)
        cue_variances = cue_covariances.diagonal(dim1=-2, dim2=-1)[:, None] + 0.02  # with a ridge penalty
        explained_variances = cue_label_covariances.square().mean(-1)[:, None] / cue_variances
        relative_fits = explained_variances / (explained_variances.amax(-1, keepdim=True) + 1e-3)
        cue_weights = (self.sharpness * relative_fits + self.cue_prior(representation)).softmax(-1)
        centred_query_cues = self.cue_projection(query_x).tanh() - cue_means
        return self.out((cue_weights * centred_query_cues / cue_variances) @ cue_label_covariances)


def _insert_spatial_axes(x: Tensor, reference: Tensor) -> Tensor:
    """Reshape `x` from `task item feature` to `task item 1 ... 1 feature`, with as many axes as `reference`."""
    return x.reshape(*x.shape[:2], *[1] * (reference.ndim - x.ndim), x.shape[-1])


class CNP(Learner[CNPState]):
    """Conditional neural process: predicts from the mean encoding of the support (Garnelo et al. 2018).

    On images it is a conditional PixelCNN. The mean encoding is called the representation.

    Departures from the paper:

    - An input and its target also enter as an elementwise product, which associates them, so one mean serves any number
      of ways.
    - The decoder also receives the number of examples.
    - An image's encoding is a coarse map instead of one vector, so that the representation keeps positions.
    - With `cues`, it also pools products of input features and label embeddings, which can reveal the condition of a
      program's branch.
    - The representation both multiplies a query's features and shifts the biases of the decoder's first layer.

    For verdicts (binary targets), `sets` selects linear weight adaptation (LWA) or non-linear bias adaptation (NLBA) of
    Vartak et al. 2017. A learned combination of each verdict's mean features then sets only the weights of a linear
    classifier, or only the biases of a network; here, those of its first layer.

    Raises:
        UsageError: If `options.cues` is set without inputs, or `options.sets` with cues or without verdicts.
    """

    @dataclass(frozen=True)
    class Options(HeadOptions):
        width: Count = 128
        """Size of the embeddings and hidden layers."""
        max_ways: Count = 64
        """Maximum number of ways, which is the number of outputs of the head."""
        cues: Natural = 0
        """Number of learned input features on which the targets are regressed, to find the one that determines them."""
        sets: Literal["both", "weights", "biases"] = "both"
        """The parameters of the decoder that the support determines. For verdicts, `weights` is LWA and `biases` is
        NLBA (Vartak et al. 2017)."""
        remember: bool = True
        """Whether to use the support. False gives the same network without adaptation, an unconditional model."""

    requirements = Requirements("labelled examples", feedback="labels") & NETWORK_REQUIREMENTS
    pads = True
    attends = False  # Whether the decoder of images has an attention layer.
    input_adapters = ("encoder", "input_projection", "cues")
    output_adapters = ("head", "label_embedding")
    options: Options

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec, options)
        self._validate_options()
        is_compilable = isinstance(spec.targets, Choice | Box) and spec.inputs != NO_INPUT
        self.traits = replace(self.traits, is_compilable=is_compilable)
        width = options.width
        self.encoder, feature_count = create_encoder(spec.inputs, options.backbone, options.finetune)
        self.input_projection = nn.Sequential(nn.Linear(feature_count, width), nn.LayerNorm(width))
        head_shape = options.get_head_shape(width, options.max_ways)._replace(attends=self.attends)
        self.head = head_for(spec.targets, head_shape)
        self.max_ways = self.head.max_ways
        self.label_embedding = nn.Linear(self.head.size, width)
        self.pair_encoder = create_mlp(2 * width, width, width)
        self.decoder = create_mlp(2 * width + 1, width, width)
        self.cues = CueRegression(width, options.cues) if options.cues else None
        # These initial weights make the untrained learner match a query against the support.
        if options.sets != "both":  # The representation starts as the difference between the two verdicts' means.
            self.label_embedding.weight.data = torch.tensor([-1.0, 1.0]).repeat(width, 1)
            nn.init.zeros_(self.label_embedding.bias)
            nn.init.orthogonal_(self.input_projection.get_parameter("0.weight"), gain=4)
        if options.sets == "weights":
            self.shared_weights = nn.Parameter(torch.zeros(width))
            self.head.out.weight.data = self.label_embedding.weight.data.T.clone()
        if self.max_ways:  # The head starts as the inverse of the label embedding.
            nn.init.orthogonal_(self.label_embedding.weight, gain=width**0.5)
            self.head.out.weight.data = self.label_embedding.weight.data.T * 8 / width

    def _validate_options(self) -> None:
        options = self.options
        if options.cues and is_generative(self.spec.inputs, self.spec.feedback):
            raise UsageError(
                f"learner.cues={options.cues} needs inputs, and the examples of a generative family have none. Set "
                "learner.cues=0."
            )
        if options.sets == "both":
            return
        if not isinstance(self.spec.targets, Verdict):
            raise UsageError(
                f"learner.sets={options.sets} needs a family whose targets are verdicts (binary labels with a fixed "
                "meaning), such as cold-start. Set learner.sets=both."
            )
        if options.cues:
            raise UsageError(f"learner.sets={options.sets} needs learner.cues=0; got {options.cues}.")

    def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
        yield self.head.find_unused_shape_options("max_ways", "mixture", "filters", "depth")

    def embed(self, x: Tensor) -> Tensor:
        return self.head.append_carried_inputs(self.input_projection(self.encoder(x)), x)

    def init(self, seeds: Tensor) -> CNPState:
        return CNPState(seeds, self.head.sample_slots(seeds))

    def observe(self, state: CNPState, evidence: Evidence) -> CNPState:
        """Add the encodings of the examples of `evidence` to the running sums in `state`.

        Unless `options.sets` is `both`, the labels are binary, and each has its own sum.
        """
        if not self.options.remember:
            evidence = map_item_fields(lambda field: field[:, :0], evidence)
        x, carried_inputs = evidence.x.tensor_split([self.options.width], -1)
        head_context = HeadContext(evidence.ways, state.slots, carried_inputs)
        label_embeddings = self.label_embedding(self.head.encode(evidence.y, head_context))
        x = _insert_spatial_axes(x, label_embeddings)
        if self.options.sets != "both":
            memberships = evidence.one_hot()[..., :2].mT  # task verdict item
            return state._replace(
                encoding_sum=state.encoding_sum + memberships @ (x * label_embeddings),
                item_count=state.item_count + memberships.sum(-1, keepdim=True),
            )
        mask = _insert_spatial_axes(evidence.mask[..., None], label_embeddings)
        encodings = x * label_embeddings + self.pair_encoder(concatenate_broadcast(x, label_embeddings))
        state = state._replace(
            encoding_sum=state.encoding_sum + torch.where(mask, encodings, 0).sum(1, keepdim=True),
            item_count=state.item_count + mask.sum(1, keepdim=True),
        )
        if self.cues:
            state = state._replace(cue_moments=state.cue_moments + self.cues.compute_moments(x, label_embeddings, mask))
        return state

    def compute_representation(self, state: CNPState) -> tuple[Tensor, Tensor]:
        """Return the support's pooled encoding, of shape `task 1 ... feature`, and its uncertainty.

        The uncertainty is `1 / sqrt(1 + item_count)`. Unless `options.sets` is `both`, that count is the rarer label's.
        """
        encoding_sum = state.encoding_sum
        item_count = state.item_count
        assert isinstance(encoding_sum, Tensor) and isinstance(item_count, Tensor), "observe must be called first."
        mean_encoding = encoding_sum / item_count.clamp(min=1)
        if self.options.sets == "both":
            return mean_encoding, (1 + item_count).rsqrt().to(mean_encoding.dtype)
        # The count of the rarer binary label limits the reliability of the combined means.
        min_count = item_count.amin(1, keepdim=True)
        shrunk_encoding = mean_encoding.sum(1, keepdim=True) * min_count / (min_count + SHRINKAGE_COUNT)
        return shrunk_encoding, (1 + min_count).rsqrt()

    def decode_queries(self, representation: Tensor, uncertainty: Tensor, query: Query) -> Tensor:
        """Return the head's input for each query, of shape `task query ... feature`."""
        x = _insert_spatial_axes(query.x[..., : self.options.width], representation)
        if self.options.sets == "weights":
            # These factors make the weights that all tasks share learn much faster than the task-specific part,
            # which would otherwise overfit.
            return (30 * self.shared_weights + 3 * representation) * x / x.shape[-1]
        decoded = apply_to_concatenation(self.decoder, concatenate_broadcast(representation, uncertainty), x)
        return decoded if self.options.sets == "biases" else representation * x + decoded

    def predict(self, state: CNPState, query: Query) -> Prediction:
        width = self.options.width
        head_context = HeadContext(query.ways, state.slots, query.x[..., width:])
        representation, uncertainty = self.compute_representation(state)
        if self.cues:
            mean_moments = state.cue_moments / torch.as_tensor(state.item_count).clamp(min=1)
            representation = representation + self.cues(mean_moments, representation, query.x[..., :width])
        return self.head(self.decode_queries(representation, uncertainty, query), head_context)
