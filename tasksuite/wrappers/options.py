"""The list of wrappers, and the union of their options as the user sets them."""

from dataclasses import dataclass, fields, make_dataclass
from typing import Any

from tasksuite.protocol import Family
from tasksuite.wrappers.active import ActiveWrapper
from tasksuite.wrappers.amplitude import AmplitudeWrapper
from tasksuite.wrappers.base import FamilyWrapper
from tasksuite.wrappers.cross_domain import CrossDomainWrapper
from tasksuite.wrappers.descriptions import DescriptionWrapper
from tasksuite.wrappers.generation import GenerationWrapper
from tasksuite.wrappers.inputs import InputWrapper
from tasksuite.wrappers.label_noise import LabelNoiseWrapper
from tasksuite.wrappers.online import OnlineWrapper
from tasksuite.wrappers.shift import ShiftWrapper
from tasksuite.wrappers.unlabelled import UnlabelledWrapper

# From the innermost to the outermost. The order affects the episodes: for example, label noise follows scaling.
WRAPPER_CLASSES: tuple[type[FamilyWrapper], ...] = (
    OnlineWrapper,
    UnlabelledWrapper,
    DescriptionWrapper,
    AmplitudeWrapper,
    LabelNoiseWrapper,
    CrossDomainWrapper,
    InputWrapper,
    ShiftWrapper,
    ActiveWrapper,
    GenerationWrapper,
)

# Run records, results and cache keys list the options in this order.
_STORED_ORDER = (
    "label_noise", "input_noise", "shift", "amplitude", "scale", "shear", "image", "query_from", "unlabelled",
    "distractors", "levels", "online", "descriptions", "active", "budget", "pick", "generate", "judge",
)  # fmt: skip

# A dataclass takes the position of a field from the last base class that has it, and its definition from the first.
_FieldOrder: Any = make_dataclass("_FieldOrder", [(name, Any, None) for name in _STORED_ORDER], frozen=True)


@dataclass(frozen=True)
class WrapperOptions(
    OnlineWrapper.Options,
    UnlabelledWrapper.Options,
    DescriptionWrapper.Options,
    AmplitudeWrapper.Options,
    LabelNoiseWrapper.Options,
    CrossDomainWrapper.Options,
    InputWrapper.Options,
    ShiftWrapper.Options,
    ActiveWrapper.Options,
    GenerationWrapper.Options,
    _FieldOrder,
):
    """The options of all wrappers. A family's own option of the same name takes precedence."""


_WRAPPER_CLASS_BY_OPTION = {
    field.name: wrapper_class for wrapper_class in WRAPPER_CLASSES for field in fields(wrapper_class.Options)
}


def find_missing_requirement(option_name: str, family: Family) -> str | None:
    """Return what the wrapper option `option_name` needs and `family` does not have, or None if it applies."""
    return _WRAPPER_CLASS_BY_OPTION[option_name].find_missing_requirement(option_name, family)
