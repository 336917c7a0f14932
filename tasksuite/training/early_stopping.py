"""The callback behind `train.early_stopping`."""

import math
from collections.abc import Mapping, Sequence

from tasksuite.training.callbacks import Callback, TrainingContext


def count_validations_since_improvement(scores: Sequence[float], min_delta: float) -> int:
    """Count the `scores` after the last improvement, which exceeds the previous improvement by over `min_delta`."""
    best_score = -math.inf
    validation_count = 0
    for score in scores:
        validation_count += 1
        if score > best_score + min_delta:
            best_score = score
            validation_count = 0
    return validation_count


class EarlyStopping(Callback):
    """Stops a run after `validation_count` consecutive validations without an improvement of over `min_delta`.

    It reads only the scores that the checkpoint stores, so a resumed run stops at the same step.
    """

    def __init__(self, validation_count: int, min_delta: float) -> None:
        self._validation_count = validation_count
        self._min_delta = min_delta

    def on_validation(self, context: TrainingContext, metrics: Mapping[str, float]) -> None:
        if count_validations_since_improvement(context.scores, self._min_delta) >= self._validation_count:
            context.request_stop(f"train.early_stopping={self._validation_count}")
