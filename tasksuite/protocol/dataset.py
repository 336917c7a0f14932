"""Single-round episodes as a PyTorch `Dataset`."""

from collections.abc import Callable
from operator import itemgetter

from torch import Tensor
from torch.utils.data import Dataset

from tasksuite.core.errors import UsageError
from tasksuite.core.torch_compat import tree_map_only
from tasksuite.protocol.messages import Episode, Indices, Round


class EpisodeDataset(Dataset[Round]):
    """A dataset with one task per element, so that the default collation returns a batched `Round`.

    Args:
        sample_episodes: Returns the batch of episodes with the given indices.
        episode_count: The length of the dataset.

    Raises:
        UsageError: If the episodes have more than one round.
    """

    def __init__(self, sample_episodes: Callable[[Indices], Episode], episode_count: int) -> None:
        if not isinstance(sample_episodes([0]), Round):
            raise UsageError(
                "A dataset needs single-round episodes, but this family's episodes have several rounds. "
                "Instead, play them with tasksuite.play."
            )
        self._sample_episodes = sample_episodes
        self._episode_indices = range(episode_count)

    def __len__(self) -> int:
        return len(self._episode_indices)

    def __getitem__(self, index: int) -> Round:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Round]:
        """Sample a `DataLoader` batch in one call, so that all its episodes have the same padding."""
        batch = self._sample_episodes([self._episode_indices[index] for index in indices])
        assert isinstance(batch, Round)
        return [tree_map_only(Tensor, itemgetter(task_index), batch) for task_index in range(len(indices))]
