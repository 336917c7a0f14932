"""The identifiers and display names of a study's results."""

import re
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from tasksuite.core import registry
from tasksuite.scoring.results import format_option_value

Size = tuple[int | None, int | None]  # (ways, shots). None means that the family has no fixed number.
Setting = tuple[tuple[str, str], ...]  # (option key, formatted value) pairs

_MAX_SLUG_LENGTH = 60


def create_setting(options: Mapping[str, Any]) -> Setting:
    """Format the values of `options`. A `file.py:name` reference loses its directory."""
    pairs = []
    for key, value in options.items():
        text = format_option_value(value)
        if registry.get_reference_file(value):
            text = registry.get_display_name(text)
        pairs.append((key, text))
    return tuple(pairs)


def format_setting(setting: Setting) -> str:
    """Return text such as `train.lr=0.1, family.noise=2`."""
    return ", ".join(f"{key}={value}" for key, value in setting)


def _append_setting(name: str, setting: Setting) -> str:
    """Append the option values in `setting` to `name`, as in `maml (inner_lr=0.1)`."""
    if not setting:
        return name
    text = format_setting(setting).replace("learner.", "").replace("family.", "")
    return f"{name} ({text})"


class CellId(NamedTuple):
    """Identifies one cell of a study's results: a model, a test family, a condition and a size, across all seeds.

    Attributes:
        family: The study's name for the test family.
        family_setting: The options of `sweep` that change the test episodes.
        learner: The study's name for the learner.
        learner_setting: The other options of `sweep`.
        trained_on: The study's name for the training family or mixture, or None for an untrained learner.
        is_in_domain: Whether the model was trained on the test family, alone or in a mixture, or is untrained.
        condition: The options that were changed at test time.
        inner_steps: The number of inner steps for a point of an adaptation curve, and otherwise None.
        has_default_steps: Whether `inner_steps` is the learner's default.
        ways: Ways of the test episodes.
        shots: Shots of the test episodes.
    """

    family: str
    family_setting: Setting = ()
    learner: str = ""
    learner_setting: Setting = ()
    trained_on: str | None = None
    is_in_domain: bool = True
    condition: Setting = ()
    inner_steps: int | None = None
    has_default_steps: bool = False
    ways: int | None = None
    shots: int | None = None

    @property
    def size(self) -> Size:
        return self.ways, self.shots

    @property
    def benchmark_name(self) -> str:
        """For example `gp (kernel=rbf)`. Cells with equal benchmark, condition and size use the same episodes."""
        return _append_setting(self.family, self.family_setting)

    @property
    def learner_name(self) -> str:
        """The learner with its swept options, for example `maml (inner_lr=0.1)`."""
        return _append_setting(self.learner, self.learner_setting)

    @property
    def model_name(self) -> str:
        """`learner_name`, with the training family if that is not the test family, for example `maml from line`."""
        if self.trained_on in (None, self.family):
            return self.learner_name
        return f"{self.learner_name} from {self.trained_on}"


def make_slug(name: str) -> str:
    """Convert `name` to lowercase ASCII that is safe in file names, LaTeX and shell commands."""
    text = name.lower()[:_MAX_SLUG_LENGTH]
    if not name.isascii():  # The checksum distinguishes names that differ only in non-ASCII characters.
        text += f" {zlib.crc32(name.encode(errors='replace')):08x}"
    return re.sub(r"[^a-z0-9]+", "-", text).strip("-") or "x"
