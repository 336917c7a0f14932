"""The magnitude of the fitted inputs, which reveals later inputs in another unit, bit depth or normalization."""

from collections.abc import Iterable

import numpy as np
from pydantic import BaseModel

from tasksuite.readers.table_schema import MAGNITUDE_TOLERANCE

_MIN_VALUE_COUNT = 32  # Fewer values can all be small, or all be positive, by chance.
_MIN_NEGATIVE_FRACTION = 0.25  # Of the largest absolute value. A negative value nearer to zero may be noise.


class InputScale(BaseModel):
    """Statistics of a sample of preprocessed items. An item's peak is its largest absolute value."""

    min_peak: float
    median_peak: float
    max_peak: float
    minimum: float
    has_fractions: bool
    value_count: int

    @property
    def is_representative(self) -> bool:
        """Whether the sample is large enough for later inputs to be compared with it."""
        return self.value_count >= _MIN_VALUE_COUNT

    def describe_mismatch(self, later: InputScale) -> str | None:
        """Return how `later` differs from this scale, completing "The inputs ...", or None if it is plausible."""
        if later.median_peak > self.max_peak * MAGNITUDE_TOLERANCE:
            return f"are about {later.median_peak / self.median_peak:,.0f} times as large as the fitted ones"
        if not later.is_representative:
            return None
        if later.median_peak < self.min_peak / MAGNITUDE_TOLERANCE:
            return f"are about {self.median_peak / later.median_peak:,.0f} times smaller than the fitted ones"
        negative_bound = -_MIN_NEGATIVE_FRACTION * self.max_peak
        if self.minimum >= 0 and later.minimum < negative_bound:
            return "have large negative values, and the fitted ones had none"
        if self.minimum < negative_bound and later.minimum >= 0 and later.max_peak <= 1:
            return "all lie between 0 and 1, but the fitted ones had large negative values"
        return None


def measure_input_scale(items: Iterable[np.ndarray]) -> InputScale | None:
    """Return the scale of those `items` that are not all zeros, or None if there are none."""
    nonzero_items = [item for item in items if item.any()]
    if not nonzero_items:
        return None
    minima = [float(item.min()) for item in nonzero_items]
    peaks = np.maximum(np.abs(minima), [float(item.max()) for item in nonzero_items])
    return InputScale(
        min_peak=peaks.min(),
        median_peak=float(np.median(peaks)),
        max_peak=peaks.max(),
        minimum=min(minima),
        has_fractions=any(item.dtype.kind == "f" and (item % 1).any() for item in nonzero_items),
        value_count=sum(item.size for item in nonzero_items),
    )
