"""The embedded examples that a predictor adapts to, grouped by task."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tasksuite.core.rng import Stream
from tasksuite.protocol import Evidence, Round, concatenate_items

UNNAMED_TASK = ""  # The task of examples that have no task column.


def group_indices(names: Iterable[str]) -> dict[str, list[int]]:
    """Return the indices at which each distinct name occurs, in order of first occurrence."""
    indices_by_name = defaultdict(list)
    for index, name in enumerate(names):
        indices_by_name[name].append(index)
    return dict(indices_by_name)


@dataclass(frozen=True, eq=False)
class SupportSet:
    """An immutable collection of embedded examples. Each `with_` method returns a new one.

    Attributes:
        tensors: CPU tensors of shape `item ...` under up to three keys, which a predictor's file stores: `x` for the
            labelled examples' embeddings, `y` for their regression targets, and `unlabelled` for the other embeddings.
        tasks: The task of each labelled example.
        labels: The class name of each labelled example. It is empty in regression.
        unlabelled_tasks: The task of each unlabelled example.
        descriptions: By class name, the encoded text or attributes that describe it. These classes belong to all tasks.
    """

    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    tasks: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    unlabelled_tasks: list[str] = field(default_factory=list)
    descriptions: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def class_names(self) -> list[str]:
        """The sorted names of all classes that have an example or a description."""
        return sorted({*self.labels, *self.descriptions})

    def list_task_classes(self, rows: Iterable[int]) -> list[str]:
        """Return the sorted class names of the task whose labelled examples have the indices `rows`.

        They are the labels of those examples, plus every class in `descriptions`, since those belong to all tasks.
        """
        return sorted({*self.descriptions, *(self.labels[row] for row in rows)})

    def count_max_ways(self) -> int:
        """Return the largest number of classes that have an example in any one task."""
        class_counts = Counter(task for task, _ in set(zip(self.tasks, self.labels, strict=False)))
        return max(class_counts.values(), default=0)

    def with_examples(self, tensors: Mapping[str, Tensor], tasks: Sequence[str], labels: Sequence[str]) -> SupportSet:
        """Append labelled examples, whose `tensors` are `x` and, in regression, `y`."""
        return replace(
            self, tensors=self._append_tensors(tensors), tasks=[*self.tasks, *tasks], labels=[*self.labels, *labels]
        )

    def with_unlabelled_examples(self, embeddings: Tensor, tasks: Sequence[str]) -> SupportSet:
        """Append unlabelled examples."""
        tensors = self._append_tensors({"unlabelled": embeddings})
        return replace(self, tensors=tensors, unlabelled_tasks=[*self.unlabelled_tasks, *tasks])

    def with_description(self, class_name: str, description: Tensor) -> SupportSet:
        """Add or replace the description of one class."""
        return replace(self, descriptions={**self.descriptions, class_name: description})

    def with_renamed_classes(self, new_names: Mapping[str, str]) -> SupportSet:
        """Rename each class that is a key of `new_names`."""
        labels = [new_names.get(label, label) for label in self.labels]
        descriptions = {new_names.get(name, name): value for name, value in self.descriptions.items()}
        return replace(self, labels=labels, descriptions=descriptions)

    def _append_tensors(self, new_tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        tensors = dict(self.tensors)
        for key, tensor in new_tensors.items():
            tensors[key] = torch.cat([tensors[key], tensor]) if key in tensors else tensor.contiguous()
        return tensors

    def create_evidence(
        self, task: str, rows: list[int], class_names: list[str], descriptions: Tensor | None, empty_embeddings: Tensor
    ) -> Evidence:
        """Create the evidence of one task, with a batch size of 1.

        Args:
            task: The task's name, which selects its unlabelled examples.
            rows: The indices of its labelled examples.
            class_names: The name of each way, or an empty list in regression.
            descriptions: Shape `way ...`, if the learner reads descriptions.
            empty_embeddings: Shape `0 ...`. It provides the embeddings' shape if there are no examples.
        """
        # An order-sensitive learner was trained on shuffled supports, whereas a directory is sorted by class.
        permutation = Stream.of("support", 0).each(len(rows)).order()
        rows = [rows[index] for index in permutation.tolist()]
        x = self.tensors.get("x", empty_embeddings)[None, rows]
        if class_names:
            way_indices = {name: index for index, name in enumerate(class_names)}
            y = torch.tensor([[way_indices[self.labels[row]] for row in rows]], dtype=torch.int64)
        else:
            y = self.tensors["y"][None, rows]
        evidence = Round.labelled(x, y, x, y, len(class_names)).support
        if descriptions is not None:
            evidence = evidence._replace(descriptions=descriptions[None])
        unlabelled_rows = [row for row, name in enumerate(self.unlabelled_tasks) if name == task]
        if not unlabelled_rows:
            return evidence
        unlabelled = Evidence.from_unlabelled(self.tensors["unlabelled"][None, unlabelled_rows], evidence.ways)
        return concatenate_items([evidence, unlabelled])
