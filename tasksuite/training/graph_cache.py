"""Caches traced or compiled gradient graphs by batch shape, and falls back to a slower mode if tracing fails."""

import logging
from typing import TYPE_CHECKING

from tasksuite.runs.records import GradientMode
from tasksuite.training.batch import Batch
from tasksuite.training.objective import Objective

if TYPE_CHECKING:
    from tasksuite.training.compiler import GradientGraph

logger = logging.getLogger(__name__)


class GraphCache:
    """The gradient graphs of one objective.

    Attributes:
        mode: How new graphs are built. A failure lowers it from `compiled` to `traced`, and from there to `eager`.
    """

    def __init__(self, objective: Objective) -> None:
        self.mode: GradientMode = "eager"
        self._objective = objective
        self._graphs: dict[object, GradientGraph] = {}

    def get_graph(self, batch: Batch) -> GradientGraph | None:
        """Return the graph for the shapes of `batch`, building it if needed, or None in eager mode."""
        if self.mode == "eager":
            return None
        obstacle = self._find_tracing_obstacle()
        if obstacle:
            logger.warning("The gradient cannot be %s, since a forward pass %s.", self.mode, obstacle)
            self.mode = "eager"
            return None
        shape_key = batch.get_shape_key()
        if shape_key not in self._graphs:
            from tasksuite.training.compiler import trace_gradient  # Slow to import, and eager training needs none.

            try:
                self._graphs[shape_key] = trace_gradient(self._objective, batch, self.mode == "compiled")
            except Exception as error:  # A missing C++ compiler and an untraceable network raise many error types.
                summary = str(error).strip().partition("\n")[0][:200]
                error_type = type(error).__name__
                logger.warning(
                    "The gradient cannot be %s, so training is slower. %s: %s", self.mode, error_type, summary
                )
                self.mode = "traced" if self.mode == "compiled" else "eager"
                return self.get_graph(batch)
        return self._graphs[shape_key]

    def _find_tracing_obstacle(self) -> str | None:
        """Return a phrase for what in the forward pass prevents tracing the gradient, or None if nothing does."""
        traits = self._objective.learner.traits
        if traits.has_side_effects:
            return "changes its weights, buffers or attributes"
        if traits.mixes_batch_items and self._objective.has_embedding:
            return "mixes batch items"
        return None
