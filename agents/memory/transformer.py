"""A transformer that adapts by in-context learning."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn

from tasksuite.agents.memory.row_memory import AttentionRowMemory
from tasksuite.agents.memory.sequence import PairedTokenLearner, SequenceOptions
from tasksuite.core.errors import UsageError
from tasksuite.options import Count
from tasksuite.protocol import Spec
from tasksuite.protocol.learner import LearnerTraits


class KeyValueCache(NamedTuple):
    """The keys and values of the evidence. Item 0 is each layer's learned null token, which is never masked."""

    keys_and_values: tuple[Tensor, ...]  # task (1 + item) (2 width), for each layer
    mask: Tensor  # task (1 + item)


class TransformerLayer(nn.Module):
    """A pre-norm transformer layer that attends to cached keys and values."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.attention_norm = nn.RMSNorm(width, 1e-5)
        self.feedforward_norm = nn.RMSNorm(width, 1e-5)
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.feedforward = nn.Sequential(nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width))
        # This token is never masked. It defines attention without evidence, and its weight reveals the item count.
        self.null_key_value = nn.Parameter(torch.zeros(2 * width))
        self._init_mimetic_attention(width)

    @torch.no_grad()
    def _init_mimetic_attention(self, width: int) -> None:
        """Initialise attention to match similar inputs and copy their feedback (after Trockman and Kolter 2023).

        With the default initialisation, accuracy stays at chance for thousands of training steps.
        """
        nn.init.orthogonal_(self.query.weight)
        self.query.weight[:, width // 2 :] *= 0.1
        self.query.weight.mul_(1.5)
        self.key.weight.copy_(self.query.weight)
        nn.init.orthogonal_(self.value.weight)
        self.out.weight.copy_(0.5 * self.value.weight.T)

    def compute_keys_and_values(self, tokens: Tensor) -> Tensor:
        """Map `tokens`, of shape `task token width`, to joined keys and values of shape `task token (2 width)`."""
        normalized_tokens = self.attention_norm(tokens)
        return torch.cat([self.key(normalized_tokens), self.value(normalized_tokens)], -1)

    def forward(self, tokens: Tensor, keys_and_values: Tensor, attention_mask: Tensor) -> Tensor:
        """Return the updated tokens.

        Args:
            tokens: Shape `task token width`.
            keys_and_values: Shape `task item (2 width)`.
            attention_mask: Shape `task token item`: True where a token may attend. Its token axis may have size 1.
        """
        queries = self.query(self.attention_norm(tokens))
        queries = rearrange(queries, "task token (head d) -> task head token d", head=self.head_count)
        keys, values = rearrange(
            keys_and_values, "task item (kv head d) -> kv task head item d", kv=2, head=self.head_count
        )
        attended = nn.functional.scaled_dot_product_attention(queries, keys, values, attention_mask[:, None])
        tokens = tokens + self.out(rearrange(attended, "task head token d -> task token (head d)"))
        return tokens + self.feedforward(self.feedforward_norm(tokens))


class Transformer(PairedTokenLearner[KeyValueCache]):
    """In-context learning with a transformer whose queries attend to the evidence, and never to each other.

    A token is an input concatenated with its feedback, with no positional encoding. Evidence attends to its own round
    and to earlier rounds, so a support set is unordered and a trial is causal. An unlabelled item is a token whose
    label embedding is zero. On regression this is the diagonal transformer neural process (TNP-D; Nguyen and Grover
    2022), with a Gaussian mixture in place of its single Gaussian if `mixture` exceeds 1.

    With rewards, a token is one time step, averaged over parallel rollouts. Each arm, or each action of a discrete
    state, also attends to its own outcomes, so one model supports any number of arms.

    Raises:
        UsageError: If `options.width` is not a multiple of `options.heads`.
    """

    @dataclass(frozen=True)
    class Options(SequenceOptions):
        layers: Count = 2
        """Number of transformer layers."""
        heads: Count = 4
        """Number of attention heads, which must divide `width`."""

    traits = LearnerTraits(is_compilable=True)
    pads = True
    takes_unlabelled = True

    def __init__(self, spec: Spec, options: Options) -> None:
        if options.width % options.heads:
            raise UsageError(f"learner.width must be a multiple of learner.heads={options.heads}; got {options.width}.")
        super().__init__(spec, options, AttentionRowMemory)
        self.layers = nn.ModuleList(TransformerLayer(options.width, options.heads) for _ in range(options.layers))

    def _list_layers(self) -> list[TransformerLayer]:
        return [layer for layer in self.layers if isinstance(layer, TransformerLayer)]

    def init_memory(self, seeds: Tensor) -> KeyValueCache:
        null_entries = tuple(layer.null_key_value.expand(len(seeds), 1, -1) for layer in self._list_layers())
        return KeyValueCache(null_entries, torch.ones_like(seeds, dtype=torch.bool)[:, None])

    def write_memory(
        self, memory: KeyValueCache, tokens: Tensor, mask: Tensor, causal_mask: Tensor | bool = True
    ) -> KeyValueCache:
        """Append the keys and values of `tokens` to the cache.

        `causal_mask`, of shape `token item`, is True for the cache entries that each token may attend to.
        """
        if mask.shape[1] == 0:
            return memory
        cache_mask = torch.cat([memory.mask, mask], 1)
        layer_caches = []
        for layer, previous_entries in zip(self._list_layers(), memory.keys_and_values, strict=True):
            keys_and_values = torch.cat([previous_entries, layer.compute_keys_and_values(tokens)], 1)
            layer_caches.append(keys_and_values)
            if len(layer_caches) < len(self.layers):  # The last layer's output is needed only for queries.
                tokens = layer(tokens, keys_and_values, cache_mask[:, None] & causal_mask)
        return KeyValueCache(tuple(layer_caches), cache_mask)

    def read_memory(self, memory: KeyValueCache, x: Tensor, causal_mask: Tensor | bool = True) -> Tensor:
        """Return the features of the queries `x`, after they attend to the cache.

        `causal_mask`, of shape `query item`, is True for the cache entries that each query may attend to.
        """
        tokens = self.create_query_tokens(x)
        for layer, keys_and_values in zip(self._list_layers(), memory.keys_and_values, strict=True):
            tokens = layer(tokens, keys_and_values, memory.mask[:, None] & causal_mask)
        return tokens

    def unroll_memory(
        self, memory: KeyValueCache, tokens: Tensor, mask: Tensor, token_rounds: Tensor, x: Tensor, query_rounds: Tensor
    ) -> Tensor:
        cache_rounds = nn.functional.pad(token_rounds, (memory.mask.shape[1], 0))  # Existing entries are in round 0.
        memory = self.write_memory(memory, tokens, mask, cache_rounds <= token_rounds[:, None])
        return self.read_memory(memory, x, cache_rounds <= query_rounds[:, None])
