"""Selects the features among the outputs of a backbone."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from gymnasium.spaces import Space
from torch import Tensor, nn

from tasksuite.core.errors import UsageError
from tasksuite.spaces import describe_space

Key = int | str | None
# Conventional names of the features in a dict, a named tuple or a Hugging Face ModelOutput, by priority.
_FEATURE_NAMES = (
    "features",
    "embedding",
    "embeddings",
    "sentence_embedding",
    "image_embeds",
    "text_embeds",
    "pooler_output",
    "last_hidden_state",
)


def get_elements(output: Any) -> dict[Key, Any]:
    """Return the parts of a backbone's output by name or index. A plain tensor has the key `None`."""
    if isinstance(output, Mapping):
        return dict(output)
    if is_dataclass(output):
        return {field.name: getattr(output, field.name) for field in fields(output)}
    return dict(enumerate(output)) if isinstance(output, tuple | list) else {None: output}


def _is_batch_of_features(value: Any, batch_size: int) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.ndim > 1 and len(value) == batch_size


def _describe_value(value: Any) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def select_features(
    network: nn.Module, space: Space[Any], outputs: Mapping[int, Any], reference: Tensor | None = None
) -> tuple[Key, list[Tensor]]:
    """Find the features in a backbone's output, which may be a tensor, a tuple, a list, a mapping or a dataclass.

    Args:
        network: The backbone, for error messages.
        space: The space of its inputs, for error messages.
        outputs: Its outputs by batch size.
        reference: For outputs of training mode, the features of the last batch in evaluation mode.

    Returns:
        The index or key of the features, or None for a plain tensor, and the features of each batch.

    Raises:
        UsageError: If no element has a float vector for each item, or several have and nothing distinguishes them.
    """
    batches = [get_elements(output) for output in outputs.values()]
    last_size, last_output = list(outputs.items())[-1]
    elements = batches[-1]
    keys = [
        key
        for key in elements
        if all(_is_batch_of_features(batch.get(key), size) for batch, size in zip(batches, outputs, strict=True))
    ]
    class_name = type(network).__name__
    if not keys:
        raise UsageError(
            f"On {describe_space(space)}, the backbone {class_name} does not give a vector of floats for each item: "
            f"for {last_size} items it returns {', '.join(map(_describe_value, elements.values()))}. "
            "Return the features with the items on the first axis."
        )
    if reference is not None:
        matching_keys = [key for key in keys if elements[key].shape == reference.shape]
        if matching_keys:
            keys = [min(matching_keys, key=lambda key: float((elements[key] - reference).abs().sum()))]
    field_names = getattr(last_output, "_fields", elements)
    keys_by_name = {name: key for name, key in zip(field_names, elements, strict=True) if key in keys}
    keys = [keys_by_name[name] for name in _FEATURE_NAMES if name in keys_by_name][:1] or keys
    if len(keys) > 1:
        candidates = ", ".join(f"{key!r}: {list(elements[key].shape)}" for key in keys)
        raise UsageError(
            f"The backbone {class_name} returns a {type(last_output).__name__} with several tensors that could be "
            f"its features ({candidates}). Return only the features, or a dict with the key 'features'."
        )
    return keys[0], [batch[keys[0]] for batch in batches]
