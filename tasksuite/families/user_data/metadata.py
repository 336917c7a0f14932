"""The metadata fitted on a user's data set, which a run or predictor stores."""

import numpy as np
from pydantic import BaseModel

from tasksuite import spaces
from tasksuite.core.errors import UsageError
from tasksuite.families.user_data.columns import fit_standardization
from tasksuite.families.user_data.examples import Examples
from tasksuite.families.user_data.image_preprocessor import DEFAULT_FIT, FITTED_FIELDS, ImagePreprocessor
from tasksuite.families.user_data.preprocessing_options import PreprocessingOptions
from tasksuite.families.user_data.preprocessors import Preprocessor, fit_preprocessor
from tasksuite.families.user_data.schemas import fit_table_schema
from tasksuite.protocol import Spec
from tasksuite.readers.image_files import compute_cache_key
from tasksuite.readers.table_schema import TableSchema


class DatasetMetadata(BaseModel):
    """Everything that is fitted on a data set. A run stores it, and so loads and predicts without the data."""

    inputs: Preprocessor
    scaling: list[tuple[float, float]] | None = None  # The mean and scale of each target; None for classes.
    splits: dict[str, list[str]] = {}  # The names of the classes or tasks in each split.
    content: str = ""  # A checksum of data that have no path.
    table_schema: TableSchema | None = None  # How later tables are parsed. None without a table, and in format 1.

    @staticmethod
    def fit(examples: Examples, rows: np.ndarray, options: PreprocessingOptions) -> DatasetMetadata:
        """Fit the preprocessor, the target scaling and the table schema. The result has no splits.

        Args:
            examples: The data set.
            rows: The training or support rows.
            options: The options that select the preprocessor.

        Raises:
            UsageError: If the inputs are invalid, or an option does not apply to them.
        """
        preprocessor = fit_preprocessor(examples, rows, options.image_size, options.fit, options.vocabulary)
        if (options.image_size or options.fit != DEFAULT_FIT) and not isinstance(preprocessor, ImagePreprocessor):
            raise UsageError(f"family.image_size and family.fit are for images, which {examples.source} lacks.")
        if options.vocabulary and examples.kind != "arrays":
            raise UsageError("family.vocabulary is for arrays of tokens. For words, set family.text.")
        scaling = None
        if examples.values is not None:
            scaling = [fit_standardization(target) for target in examples.values[rows].T]
        table_schema = fit_table_schema(examples, rows, preprocessor)
        return DatasetMetadata(inputs=preprocessor, scaling=scaling, table_schema=table_schema)

    def compute_checksum(self) -> str:
        """Return 8 hexadecimal digits that identify the preprocessor, scaling and splits, for cache keys."""
        metadata_json = self.model_dump_json(exclude={"inputs": set(FITTED_FIELDS), "table_schema": True})
        return compute_cache_key([metadata_json])[:8]

    @property
    def spec(self) -> Spec:
        """The spaces of the preprocessed inputs and targets."""
        targets = spaces.Scaled(*zip(*self.scaling, strict=True)) if self.scaling else spaces.Choice()
        return Spec(self.inputs.space, targets)
