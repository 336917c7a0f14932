"""Encoders of text and of token sequences that need no download."""

import torch
from gymnasium.spaces import MultiDiscrete
from torch import Tensor, nn
from torch.nn import functional

from tasksuite.agents.networks.layers import concatenate_neighbours
from tasksuite.core.rng import Stream
from tasksuite.protocol import Preprocessor

_BUCKET_COUNT = 2048
_HIDDEN_SIZE = 64
_MIN_NGRAM_LENGTH = 3
_MAX_NGRAM_LENGTH = 5


class NgramCounts(Preprocessor):
    """The square roots of the hashed counts of a text's byte 3-, 4- and 5-grams, ignoring ASCII case."""

    def preprocess(self, x: Tensor) -> Tensor:
        if not torch.compiler.is_exporting():  # Removing the padding only saves time.
            x = x[:, : int(x.count_nonzero(1).max())]
        x = x.long()
        x = torch.where((x >= ord("A")) & (x <= ord("Z")), x + 32, x)
        padded = functional.pad(x, (1, _MAX_NGRAM_LENGTH - 1))
        valid_mask = (padded > 0) | (torch.arange(padded.shape[1], device=x.device) == 0)
        padded = padded.masked_fill(padded == 0, ord(" "))
        start_count = x.shape[1] + 1
        counts = torch.zeros(x.shape[0], _BUCKET_COUNT, device=x.device)
        ngram_codes = torch.zeros_like(padded[:, :start_count])
        for offset in range(_MAX_NGRAM_LENGTH):
            ngram_codes = ngram_codes * 256 + padded[:, offset : offset + start_count]
            if offset + 1 >= _MIN_NGRAM_LENGTH:
                # An n-gram may end on the one space after the text, so its last byte but one must be valid.
                is_valid = valid_mask[:, offset - 1 :][:, :start_count]
                counts.scatter_add_(1, Stream.of("ngram", ngram_codes).below(_BUCKET_COUNT), is_valid.float())
        return 3 * functional.normalize(counts.sqrt(), dim=1)


def create_ngram_encoder() -> nn.Module:
    """Create a linear map of `NgramCounts` that starts as a scaled orthogonal projection, which preserves distances."""
    feature_count = 4 * _HIDDEN_SIZE
    projection = nn.Linear(_BUCKET_COUNT, feature_count, bias=False)
    nn.init.orthogonal_(projection.weight, gain=(_BUCKET_COUNT / feature_count) ** 0.5)
    return nn.Sequential(NgramCounts(), projection)


class TokenEncoder(nn.Module):
    """Token and position embeddings, a residual layer over windows of three tokens, and mean pooling."""

    def __init__(self, space: MultiDiscrete) -> None:
        super().__init__()
        self.min_token = int(space.start.min())
        self.tokens = nn.Embedding(int((space.start + space.nvec).max()) - self.min_token, _HIDDEN_SIZE)
        self.positions = nn.Parameter(0.3 * torch.randn(space.nvec.size, _HIDDEN_SIZE))
        self.mix = nn.Linear(3 * _HIDDEN_SIZE, _HIDDEN_SIZE)

    def forward(self, x: Tensor) -> Tensor:
        embeddings = self.tokens(x.flatten(1) - self.min_token) + self.positions
        return (embeddings + self.mix(concatenate_neighbours(embeddings)).relu()).mean(1)
