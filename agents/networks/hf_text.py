"""Features of Hugging Face text models, as each model's reference usage computes them."""

import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tasksuite.core.errors import UsageError, require_extra
from tasksuite.spaces import MAX_TEXT_BYTES, decode_texts

_DEFAULT_MAX_LENGTH = 512  # in tokens, for a model that states no limit
_UNSET_MAX_LENGTH = 10**9  # A tokenizer with no limit reports a larger one.
# Text towers that are saved by themselves, and whose pooled output is the embedding.
_POOLED_MODEL_TYPES = ("clip_text_model", "siglip_text_model", "siglip2_text_model", "dpr")
_PADDED_MODEL_TYPES = ("siglip",)  # They pool the last position, and were trained on padding to the maximum length.

TokenBatch = list[tuple[Sequence[int], Sequence[int]]]  # Each text's token ids and attention mask.


@dataclass(frozen=True)
class Tokenizer:
    """Converts texts to token ids and attention masks, of shape `item 2 token`, padded on the right to `max_length`."""

    tokenize: Callable[[list[str]], TokenBatch]
    max_length: int
    padding_id: int

    def __call__(self, x: Tensor) -> Tensor:
        tokens = torch.zeros(len(x), 2, self.max_length, dtype=torch.int64)
        tokens[:, 0] = self.padding_id
        tokens[:, 1, 0] = 1  # An empty text may have no token.
        for index, (ids, mask) in enumerate(self.tokenize(decode_texts(x))):
            tokens[index, :, : len(ids)] = torch.tensor([ids, mask], dtype=torch.int64)
        return tokens.to(x.device)


def _remove_padding(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ids and the mask, cut to the longest text."""
    ids, mask = tokens[..., : int(tokens[:, 1].sum(1).max())].unbind(1)
    return ids, mask


class TextModel(nn.Module):
    """A transformer with one of the poolings `mean`, `cls`, `lasttoken`, `pooler` and `paired` (as in CLIP)."""

    def __init__(self, model: Any, pooling: str, keeps_padding: bool = False) -> None:
        super().__init__()
        self.model = model
        self.pooling = pooling
        self.keeps_padding = keeps_padding
        self._accepts_mask = "attention_mask" in inspect.signature(model.forward).parameters

    def forward(self, tokens: Tensor) -> Tensor:
        if self._accepts_mask or self.keeps_padding:
            return self._embed_tokens(tokens)
        # Without an attention mask, as in FNet, padding would change the features.
        return torch.cat([self._embed_tokens(text) for text in tokens.split(1)])

    def _embed_tokens(self, tokens: Tensor) -> Tensor:
        ids, mask = tokens.unbind(1) if self.keeps_padding else _remove_padding(tokens)
        if self.pooling == "paired":
            return self.model.get_text_features(input_ids=ids, attention_mask=mask).pooler_output
        output = self.model(input_ids=ids, attention_mask=mask)
        if self.pooling == "pooler":
            return output.text_embeds if "text_embeds" in output else output.pooler_output
        states = output.last_hidden_state
        lengths = mask.sum(1)
        if self.pooling == "mean":
            return (states * mask[..., None]).sum(1) / lengths[:, None]
        return states[:, 0] if self.pooling == "cls" else states[torch.arange(len(states)), lengths - 1]


class SentenceModel(nn.Module):
    """Runs the modules of a sentence-transformers model: the transformer, pooling, and any dense or norm layers."""

    def __init__(self, pipeline: Any, constant_inputs: dict[str, Any]) -> None:
        super().__init__()
        self.model = pipeline[0].auto_model  # under the name that `TextModel` gives it
        self.layers = nn.ModuleList(list(pipeline)[1:])
        self._run_transformer = pipeline[0].forward
        self._constant_inputs = constant_inputs
        self._feature_count = pipeline.truncate_dim

    def forward(self, tokens: Tensor) -> Tensor:
        ids, mask = _remove_padding(tokens)
        values = self._run_transformer({**self._constant_inputs, "input_ids": ids, "attention_mask": mask})
        for layer in self.layers:
            values = layer(values)
        return values["sentence_embedding"][:, : self._feature_count]


def _read_json(name: str, file_name: str, options: dict[str, Any]) -> Any:
    """Return the content of a model's JSON file, or an empty dict if it has no such file."""
    from transformers.utils import cached_file

    path = cached_file(name, file_name, revision=options.get("revision"), _raise_exceptions_for_missing_entries=False)
    return json.loads(Path(path).read_bytes()) if path else {}


def _tokenize_texts(tokenizer: Any, max_length: int, padding: str | bool, texts: list[str]) -> TokenBatch:
    encoding = tokenizer(texts, truncation=True, max_length=max_length, padding=padding)
    masks = encoding.get("attention_mask") or [[1] * len(ids) for ids in encoding["input_ids"]]
    return list(zip(encoding["input_ids"], masks, strict=True))


def _tokenize_sentences(pipeline: Any, prompt: str | None, texts: list[str]) -> TokenBatch:
    encoding = pipeline.preprocess(texts, prompt=prompt)
    rows = zip(encoding["input_ids"], encoding["attention_mask"].bool(), strict=True)
    return [(ids[mask].tolist(), [1] * int(mask.sum())) for ids, mask in rows]


def _load_sentence_model(name: str, options: dict[str, Any]) -> tuple[Tokenizer, nn.Module]:
    require_extra("sentence_transformers", "pretrained", f"hf:{name}")
    from sentence_transformers import SentenceTransformer

    pipeline = SentenceTransformer(name, device="cpu", model_kwargs={"dtype": torch.float32}, **options).eval()
    if not hasattr(pipeline[0], "auto_model"):
        raise UsageError(f"hf:{name} begins with {type(pipeline[0]).__name__}; only a Transformer module is supported.")
    prompt = pipeline.prompts.get(pipeline.default_prompt_name or "")
    sample = pipeline.preprocess(["first", "second text"], prompt=prompt)
    constant_inputs = {key: value for key, value in sample.items() if not (torch.is_tensor(value) and value.ndim > 1)}
    # A text of `MAX_TEXT_BYTES` bytes has at most as many tokens, plus those of the prompt and any template.
    max_length = min(pipeline.max_seq_length or _DEFAULT_MAX_LENGTH, MAX_TEXT_BYTES + sample["input_ids"].shape[1])
    tokenizer = Tokenizer(
        partial(_tokenize_sentences, pipeline, prompt), max_length, pipeline.tokenizer.pad_token_id or 0
    )
    return tokenizer, SentenceModel(pipeline, constant_inputs)


def _get_max_length(model: Any, tokenizer: Any) -> int:
    position_count = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if position_count is None or position_count < 1:
        has_limit = tokenizer.model_max_length < _UNSET_MAX_LENGTH
        return min(tokenizer.model_max_length, MAX_TEXT_BYTES) if has_limit else _DEFAULT_MAX_LENGTH
    position_table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    padding_index = getattr(position_table, "padding_idx", None)
    if padding_index is not None:  # RoBERTa's positions start after it.
        position_count -= padding_index + 1
    return min(tokenizer.model_max_length, position_count, MAX_TEXT_BYTES)


def _get_stated_pooling(pooling_config: dict[str, Any]) -> str:
    """Return the pooling that a sentence-transformers configuration selects: `cls`, `lasttoken` or `mean`."""
    for pooling, key in {"cls": "pooling_mode_cls_token", "lasttoken": "pooling_mode_lasttoken"}.items():
        if pooling_config.get(key) or pooling_config.get("pooling_mode") == pooling:
            return pooling
    return "mean"


def load_text_model(
    name: str, model: Any, paired: bool, options: dict[str, Any], version: int
) -> tuple[Tokenizer, nn.Module]:
    """Return the tokenizer and the network of a text model.

    Args:
        name: The model's name or directory.
        model: The loaded transformer.
        paired: Whether it has an image tower too, as CLIP does.
        options: Arguments of `from_pretrained`.
        version: The feature version. Version 1 applies no sentence-transformers module but three kinds of pooling.

    Raises:
        UsageError: If it is a sentence-transformers model that does not begin with a transformer.
    """
    import transformers

    if version > 1 and not paired and _read_json(name, "modules.json", options):
        return _load_sentence_model(name, options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    max_length = _get_max_length(model, tokenizer)
    if version == 1:
        max_length = min(max_length, _DEFAULT_MAX_LENGTH)
    max_length = _read_json(name, "sentence_bert_config.json", options).get("max_seq_length") or max_length
    model_type = model.config.model_type
    pooling = _get_stated_pooling(_read_json(name, "1_Pooling/config.json", options))
    if paired:
        pooling = "paired"
    elif version > 1 and model_type in _POOLED_MODEL_TYPES:
        pooling = "pooler"
    keeps_padding = pooling in ("paired", "pooler") and model_type.startswith(_PADDED_MODEL_TYPES)
    tokenize = partial(_tokenize_texts, tokenizer, max_length, "max_length" if keeps_padding else False)
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    return Tokenizer(tokenize, max_length, tokenizer.pad_token_id or 0), TextModel(encoder, pooling, keeps_padding)
