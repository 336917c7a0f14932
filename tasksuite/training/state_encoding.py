"""Converts a nested `state_dict` to JSON and named tensors, so that a checkpoint stores it without pickle."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from tasksuite.core.errors import UsageError


def encode_state(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Return `value` as JSON values, and add its tensors to `tensors` under keys that start with `name`.

    Raises:
        UsageError: If `value` holds an object other than a tensor, number, string, `None`, list, tuple or dict.
    """
    match value:
        case np.generic():
            return value.item()
        case None | int() | float() | str():
            return value
        case Tensor():
            key = f"{name}.{len(tensors)}"
            tensors[key] = value
            return {"tensor": key}
        case list():
            return [encode_state(item, name, tensors) for item in value]
        case tuple():
            return {"tuple": encode_state(list(value), name, tensors)}
        case dict():
            items = [[key, item] for key, item in value.items()]  # A key need not be a string.
            return {"counter" if isinstance(value, Counter) else "dict": encode_state(items, name, tensors)}
    raise UsageError(
        f"The state_dict of train.optimiser or train.schedule holds a {type(value).__name__}, which a checkpoint "
        "cannot store. Return only tensors, numbers, strings, lists, tuples and dicts from state_dict."
    )


def decode_state(encoded: Any, tensors: Mapping[str, Tensor]) -> Any:
    """Return the value that `encode_state` converted to `encoded` and `tensors`."""
    match encoded:
        case list():
            return [decode_state(item, tensors) for item in encoded]
        case {"tensor": key}:
            return tensors[key]
        case {"tuple": items}:
            return tuple(decode_state(items, tensors))
        case {"dict": items}:
            return dict(decode_state(items, tensors))
        case {"counter": items}:
            return Counter(dict(decode_state(items, tensors)))
    return encoded
