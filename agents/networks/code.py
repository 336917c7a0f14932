"""Encoders of Python programs that need no download. They tokenise the source and never execute it."""

import keyword
import re
import zlib
from collections import Counter
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from tasksuite.agents.networks.layers import concatenate_neighbours
from tasksuite.core.torch_compat import is_concrete_cpu_tensor
from tasksuite.protocol import Preprocessor
from tasksuite.spaces import decode_texts

_VOCABULARY_SIZE = 1024
_MAX_TOKENS = 256
_MAX_HEADER_WORDS = 32
_RANK_COUNT = 16  # Larger ranks and depths share the last embedding.
_HIDDEN_SIZE = 64
_HEAD_COUNT = 4
_COUNT_BUCKETS = 2048
_LENGTH_GROUP_SIZE = 16  # Programs of similar length are encoded together, to skip their padding.
_TOKEN_PATTERN = re.compile(r"""#.*|"[^"\n]*"|'[^'\n]*'|\w+|[-+*/=!<>]=|//|\*\*|\S""")
_BUILT_IN_NAMES = """abs all any bool dict enumerate filter float input int isinstance len list map max min print range
reversed round set sorted str sum tuple type zip __blank__"""
_RESERVED_NAMES = {*keyword.kwlist, *_BUILT_IN_NAMES.split()}
_BINDING_TERMINATORS = {"for": "in", "lambda": ":", "import": "\n"}


class TokenRole(IntEnum):
    """The syntactic role of a Python token, such as string or parameter. The values index an embedding table."""

    OTHER = 0
    PARAMETER = 1
    VARIABLE = 2
    FUNCTION = 3
    UNDEFINED = 4
    STRING = 5
    NUMBER = 6


class TokenFeatures(NamedTuple):
    """The indices that represent one token.

    Attributes:
        word_id: The hash of the token. All identifiers that the author chose share one, so renaming changes nothing.
        role: A `TokenRole`.
        rank: For such an identifier, its position among those of its role.
        depth: The indentation level of its line.
    """

    word_id: int
    role: int
    rank: int
    depth: int


def _hash_token(token: str, bucket_count: int = _VOCABULARY_SIZE) -> int:
    return 1 + zlib.crc32(token.encode(errors="replace")) % (bucket_count - 1)  # 0 is padding.


def _tokenize_lines(source: str) -> list[tuple[int, list[str]]]:
    """Return the indentation level and the tokens of each line that has any, without comments."""
    lines = []
    indents = [0]
    for line in source.expandtabs(4).splitlines():
        tokens = [token for token in _TOKEN_PATTERN.findall(line) if token[0] != "#"]
        if tokens:
            indent = len(line) - len(line.lstrip())
            indents = [outer_indent for outer_indent in indents if outer_indent < indent] + [indent]
            lines.append((len(indents) - 1, tokens))
    return lines


def _find_bound_names(tokens: list[str]) -> list[str]:
    """Return the distinct identifiers that a line binds by `for`, `lambda`, `import` or assignment."""
    targets = []
    for index, token in enumerate(tokens):
        terminator = _BINDING_TERMINATORS.get(token)
        if terminator:
            remaining_tokens = [*tokens[index + 1 :], terminator]
            targets += remaining_tokens[: remaining_tokens.index(terminator)]
    if "=" in tokens:
        left_side = tokens[: tokens.index("=")]
        if {"[", "(", "."}.isdisjoint(left_side):
            targets += left_side
    return [token for token in dict.fromkeys(targets) if token.isidentifier()]


def _classify_token(token: str, is_attribute: bool, scopes: dict[TokenRole, list[str]]) -> tuple[str, TokenRole, int]:
    """Return the word that represents a Python `token`, its role, and its index among the names of that role.

    Every identifier that the program's author chose is represented by the word `name`.
    """
    if token[0] in "'\"":
        return token, TokenRole.STRING, 0
    if token[0].isdigit():
        return token, TokenRole.NUMBER, 0
    if is_attribute or not token.isidentifier():
        return token, TokenRole.OTHER, 0
    for role, names in scopes.items():
        if token in names:
            return "name", role, names.index(token)
    if token in _RESERVED_NAMES:
        return token, TokenRole.OTHER, 0
    return "name", TokenRole.UNDEFINED, 0


def describe_tokens(source: str) -> list[TokenFeatures]:
    """Return the features of each token of a Python program. Each line begins with a newline token."""
    lines = _tokenize_lines(source)
    functions = [tokens[1] for _, tokens in lines if tokens[0] == "def" and len(tokens) > 1]
    parameters: list[str] = []
    variables: list[str] = []
    features = []
    for depth, tokens in lines:
        if tokens[0] == "def":
            if depth == 0:  # A nested function keeps the enclosing scope.
                parameters.clear()
                variables.clear()
            parameters += [token for token in tokens[2:] if token.isidentifier()]
        variables += [name for name in _find_bound_names(tokens) if name not in variables]
        scopes = {TokenRole.PARAMETER: parameters, TokenRole.VARIABLE: variables, TokenRole.FUNCTION: functions}
        clamped_depth = min(depth, _RANK_COUNT - 1)
        features.append(TokenFeatures(_hash_token("\n"), int(TokenRole.OTHER), 0, clamped_depth))
        for previous_token, token in zip(["", *tokens], tokens, strict=False):
            word, role, rank = _classify_token(token, previous_token == ".", scopes)
            features.append(TokenFeatures(_hash_token(word), int(role), min(rank, _RANK_COUNT - 1), clamped_depth))
    return features


class CodeTokenizer(Preprocessor):
    """Converts programs to token features, of shape `item token 4`.

    The words of up to two leading comment lines come first, followed by the result of `describe_tokens`.
    """

    def preprocess(self, x: Tensor) -> Tensor:
        tokens = torch.zeros(len(x), _MAX_HEADER_WORDS + _MAX_TOKENS, 4, dtype=torch.int16)
        for row, source in zip(tokens, decode_texts(x), strict=True):
            header_match = re.match(r"(?:#.*\n){0,2}", source)
            header = header_match[0].lower() if header_match else ""
            word_ids = [_hash_token(word) for word in re.findall(r"\w+", header)[:_MAX_HEADER_WORDS]]
            features = describe_tokens(source)[:_MAX_TOKENS]
            row[: len(word_ids), 0] = torch.tensor(word_ids)
            row[_MAX_HEADER_WORDS : _MAX_HEADER_WORDS + len(features)] = torch.tensor(features).view(-1, 4)
        return tokens.to(x.device)


class TokenCounts(Preprocessor):
    """Converts programs to hashed counts of their non-comment tokens and indentation levels, of shape `item bucket`."""

    def preprocess(self, x: Tensor) -> Tensor:
        counts = torch.zeros(len(x), _COUNT_BUCKETS)
        for row, source in zip(counts, decode_texts(x), strict=True):
            tokens = [token for depth, line in _tokenize_lines(source) for token in (f"\n{depth}", *line)]
            bucket_counts = Counter(_hash_token(token, _COUNT_BUCKETS) for token in tokens)
            row[list(bucket_counts)] = torch.tensor(list(bucket_counts.values()), dtype=counts.dtype)
        return counts.to(x.device)


class CodeTransformerLayer(nn.Module):
    """A gated linear unit over windows of three tokens, followed by self-attention. Both are residual."""

    def __init__(self) -> None:
        super().__init__()
        self.first_norm = nn.LayerNorm(_HIDDEN_SIZE)  # before the attention
        self.second_norm = nn.LayerNorm(_HIDDEN_SIZE)  # before the gated unit
        self.ask = nn.Linear(_HIDDEN_SIZE, 3 * _HIDDEN_SIZE)  # queries, keys and values
        self.out = nn.Linear(_HIDDEN_SIZE, _HIDDEN_SIZE)
        self.near = nn.Linear(3 * _HIDDEN_SIZE, 2 * _HIDDEN_SIZE)  # the gated unit's input projection
        self.back = nn.Linear(_HIDDEN_SIZE, _HIDDEN_SIZE)  # its output projection

    def forward(self, x: Tensor, valid_mask: Tensor) -> Tensor:
        windows = concatenate_neighbours(self.second_norm(x) * valid_mask[..., None])
        activations, gates = self.near(windows).chunk(2, -1)
        x = x + self.back(activations * gates)
        query, key, value = self.ask(self.first_norm(x)).unflatten(-1, (3, _HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, valid_mask[:, None, None])
        return x + self.out(attended.transpose(1, 2).flatten(2))


class CodeTransformer(nn.Module):
    """Two layers over the program's tokens and a task token, which is the mean embedding of the header's words.

    The features are max-pooled over the tokens, because one wrong token can decide a program's label.
    """

    def __init__(self) -> None:
        super().__init__()
        table_sizes = (_VOCABULARY_SIZE, len(TokenRole), _RANK_COUNT, _RANK_COUNT)
        self.tables = nn.ModuleList(nn.Embedding(size, _HIDDEN_SIZE) for size in table_sizes)
        self.task = nn.Embedding(_VOCABULARY_SIZE, _HIDDEN_SIZE)
        nn.init.normal_(self.task.weight, std=0.1)
        self.layers = nn.ModuleList(CodeTransformerLayer() for _ in range(2))
        self.norm = nn.LayerNorm(_HIDDEN_SIZE)
        self.out = nn.Linear(_HIDDEN_SIZE, 4 * _HIDDEN_SIZE)

    def _encode_programs(self, header_ids: Tensor, tokens: Tensor) -> Tensor:
        header_mask = (header_ids > 0)[..., None]
        header_sum = (self.task(header_ids) * header_mask).sum(1, keepdim=True)
        task_token = header_sum / header_mask.sum(1, keepdim=True).clamp(min=1)
        embeddings = [table(indices) for table, indices in zip(self.tables, tokens.unbind(-1), strict=True)]
        x = torch.cat([task_token, torch.stack(embeddings).sum(0) / 2], 1)
        valid_mask = functional.pad(tokens[..., 0] > 0, (1, 0), value=True)
        for layer in self.layers:
            x = layer(x, valid_mask)
        return self.out(self.norm(x)).masked_fill(~valid_mask[..., None], -1e4).max(1).values / 2

    def forward(self, x: Tensor) -> Tensor:
        header_ids = x[:, :_MAX_HEADER_WORDS, 0].long()
        tokens = x[:, _MAX_HEADER_WORDS:].long()
        if not (is_concrete_cpu_tensor(x) and len(x)):
            return self._encode_programs(header_ids, tokens)
        lengths, order = (tokens[..., 0] > 0).sum(1).sort()
        groups = zip(order.split(_LENGTH_GROUP_SIZE), lengths.split(_LENGTH_GROUP_SIZE), strict=True)
        features = [
            self._encode_programs(header_ids[indices], tokens[indices, : group_lengths[-1]])
            for indices, group_lengths in groups
        ]
        return torch.cat(features)[order.argsort()]


def create_code_encoder() -> nn.Module:
    """Create the backbone `code`."""
    return nn.Sequential(CodeTokenizer(), CodeTransformer())
