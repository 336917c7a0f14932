"""The options of a user's data set that select its splits and its preprocessor."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from tasksuite.core.option_usage import Unused, Usage
from tasksuite.families.user_data.image_preprocessor import DEFAULT_FIT
from tasksuite.options import Count, Natural
from tasksuite.readers.image_conversion import Fit
from tasksuite.readers.splitting import Names


@dataclass(frozen=True, kw_only=True)
class PreprocessingOptions:
    """The options that select the splits and the preprocessor."""

    partition: str | None = None
    """A directory with `train.txt`, `val.txt` or `test.txt`, with one name per line, or the column that names each
    row's split. If the training split is listed, unlisted names are not used."""
    val: Names = ()
    """The names of the validation classes or tasks, as in `cat,dog`. By default, a hash of each name selects 20%."""
    test: Names = ()
    """The names of the test classes or tasks, as in `cat,dog`. By default, a hash of each name selects 20%."""
    fold: Natural | None = None
    """The cross-validation fold to test on, from 0. The next fold is the validation split. To run them all, use
    `--sweep family.fold=0,1,2,3,4`."""
    folds: Count = 5
    """The number of equal cross-validation folds, at least 3. It applies only with `fold`."""
    image_size: Annotated[int, Field(ge=1, le=2048)] | None = None
    """The side of the square to which images are resized, in pixels. By default, it is the largest shorter side among
    32 training images, from 16 to 256, and images with an aspect ratio above 2 keep it, up to 1,024 pixels."""
    fit: Fit = DEFAULT_FIT
    """The resize mode for non-square images: `squeeze` changes the aspect ratio, `pad` adds a white border, and
    `crop` keeps the central square."""
    vocabulary: Annotated[int, Field(ge=1, le=10_000_000)] | None = None
    """The vocabulary size. If it is set, arrays of integers are token IDs."""

    def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
        """Yield the options that have no effect under the values of the others."""
        if self.fold is None:
            yield Unused("folds", reason="it applies only with family.fold, which selects the fold to test")
