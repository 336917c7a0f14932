"""SNAIL, the simple neural attentive learner (Mishra et al. 2018).

Each block computes new features for some tokens from a cache, which holds its projection of every evidence token. The
`forward` method of both kinds of block takes:

- `tokens`: Shape `task token feature`.
- `positions`: Shape `task token`: the number of valid evidence tokens that precede each token.
- `cache`: Shape `task (1 + item) feature`. Its first entry is learned, and represents the time before the first token.
- `valid_counts`: Shape `task (1 + item)`, as in `SNAILMemory`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tasksuite.agents.memory.row_memory import AttentionRowMemory
from tasksuite.agents.memory.sequence import PairedTokenLearner, SequenceOptions
from tasksuite.options import Count
from tasksuite.protocol import Spec


class SNAILMemory(NamedTuple):
    caches: tuple[Tensor, ...]  # task (1 + item) feature, for each block
    valid_counts: Tensor  # task (1 + item); the cumulative number of valid tokens, which padding does not increase


class DenseBlock(nn.Module):
    """A causal convolution of kernel size 2 with a gated activation, over a token and the one `dilation` before it."""

    def __init__(self, input_size: int, filter_count: int, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.output_size = filter_count
        self.current_projection = nn.Linear(input_size, 2 * filter_count)
        self.cache_projection = nn.Linear(input_size, 2 * filter_count, bias=False)
        self.initial_cache = nn.Parameter(torch.zeros(2 * filter_count))

    def forward(self, tokens: Tensor, positions: Tensor, cache: Tensor, valid_counts: Tensor) -> Tensor:
        """Convolve each token with the cache entry `dilation` valid tokens earlier, or else with the first entry.

        `positions` holds the number of valid tokens before each token. `valid_counts` holds the cumulative number of
        valid tokens at each entry of `cache`.
        """
        cache_indices = torch.searchsorted(valid_counts, (positions + 1 - self.dilation).contiguous())
        convolution = self.current_projection(tokens) + cache.take_along_dim(cache_indices[..., None], 1)
        filters, gates = convolution.chunk(2, -1)
        return filters.tanh() * gates.sigmoid()


class AttentionBlock(nn.Module):
    """Single-head causal attention over the earlier valid tokens and the learned first entry of the cache."""

    def __init__(self, input_size: int, key_size: int) -> None:
        super().__init__()
        self.output_size = key_size
        self.query_projection = nn.Linear(input_size, key_size, bias=False)
        self.cache_projection = nn.Linear(input_size, 2 * key_size, bias=False)
        self.initial_cache = nn.Parameter(torch.zeros(2 * key_size))

    def forward(self, tokens: Tensor, positions: Tensor, cache: Tensor, valid_counts: Tensor) -> Tensor:
        """Attend from each token to the keys and values in `cache` that precede it.

        `positions` holds the number of valid tokens before each token. `valid_counts` holds the cumulative number of
        valid tokens at each entry of `cache`, so a repeated count marks padding.
        """
        is_valid = valid_counts.diff(dim=1, prepend=valid_counts[:, :1] - 1) > 0
        attention_mask = is_valid[:, None] & (valid_counts[:, None] <= positions[..., None])
        keys, values = cache.chunk(2, -1)
        return nn.functional.scaled_dot_product_attention(self.query_projection(tokens), keys, values, attention_mask)


class SNAIL(PairedTokenLearner[SNAILMemory]):
    """Causal attention interleaved with dilated temporal convolutions (Mishra et al. 2018).

    Each block concatenates its output to a token's features. As in the paper, a query is the token that follows the
    evidence; all queries are computed in parallel.

    Departures from the paper:

    - The blocks are smaller, and `depth` is fixed instead of growing with the sequence length.
    - A token attends to a learned key and value instead of to itself.
    - The first attention block is initialised to match tokens by their inputs.
    - Rewards are encoded as for `transformer`, and training uses PPO.
    """

    @dataclass(frozen=True)
    class Options(SequenceOptions):
        filters: Count = 16
        """Number of features that each dense block appends to a token."""
        depth: Count = 4
        """Number of dense blocks in each of the two convolution stacks, whose receptive field is 2**depth tokens."""

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec, options, AttentionRowMemory)
        width = options.width
        half_width = width // 2
        blocks: list[AttentionBlock | DenseBlock] = [AttentionBlock(width, half_width)]
        feature_count = width + half_width
        for _ in range(2):
            for level in range(options.depth):
                blocks.append(DenseBlock(feature_count, options.filters, dilation=2**level))
                feature_count += options.filters
            blocks.append(AttentionBlock(feature_count, half_width))
            feature_count += half_width
        self.blocks = nn.ModuleList(blocks)
        self.out = nn.Linear(feature_count, width)
        with torch.no_grad():
            # The first block's queries and keys are the inputs, and its values the labels, which `out` passes on.
            self.blocks.get_parameter("0.query_projection.weight").copy_(torch.eye(half_width, width))
            self.blocks.get_parameter("0.cache_projection.weight").copy_(torch.eye(width))
            self.out.weight.mul_(0.3)
            self.out.weight[half_width:, width : width + half_width] += torch.eye(half_width)

    def _list_blocks(self) -> list[AttentionBlock | DenseBlock]:
        return [block for block in self.blocks if isinstance(block, AttentionBlock | DenseBlock)]

    def init_memory(self, seeds: Tensor) -> SNAILMemory:
        caches = tuple(block.initial_cache.expand(len(seeds), 1, -1) for block in self._list_blocks())
        return SNAILMemory(caches, torch.zeros_like(seeds[:, None]))

    def write_memory(self, memory: SNAILMemory, tokens: Tensor, mask: Tensor) -> SNAILMemory:
        """Append `tokens` to the cache of every block, and extend the cumulative count of valid tokens by `mask`."""
        valid_counts = torch.cat([memory.valid_counts, memory.valid_counts[:, -1:] + mask.cumsum(1)], 1)
        positions = valid_counts[:, memory.valid_counts.shape[1] - 1 : -1]
        caches = []
        for block, previous_cache in zip(self._list_blocks(), memory.caches, strict=True):
            cache = torch.cat([previous_cache, block.cache_projection(tokens)], 1)
            caches.append(cache)
            if len(caches) < len(self.blocks):  # The last block's output is needed only for queries.
                tokens = torch.cat([tokens, block(tokens, positions, cache, valid_counts)], -1)
        return SNAILMemory(tuple(caches), valid_counts)

    def _read_at_positions(self, memory: SNAILMemory, x: Tensor, positions: Tensor) -> Tensor:
        """Return the features of the queries `x`, each of which sees as many valid tokens as `positions` gives."""
        tokens = self.create_query_tokens(x)
        for block, cache in zip(self._list_blocks(), memory.caches, strict=True):
            tokens = torch.cat([tokens, block(tokens, positions, cache, memory.valid_counts)], -1)
        return self.out(tokens)

    def read_memory(self, memory: SNAILMemory, x: Tensor) -> Tensor:
        return self._read_at_positions(memory, x, memory.valid_counts[:, -1:].expand(x.shape[:2]))

    def unroll_memory(
        self, memory: SNAILMemory, tokens: Tensor, mask: Tensor, token_rounds: Tensor, x: Tensor, query_rounds: Tensor
    ) -> Tensor:
        memory = self.write_memory(memory, tokens, mask)
        visible_counts = torch.searchsorted(token_rounds, query_rounds, right=True)
        return self._read_at_positions(memory, x, memory.valid_counts[:, visible_counts])
