"""Adapts a learner to each task of a support, and answers queries from the adapted states."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tasksuite import spaces
from tasksuite.core.errors import UsageError
from tasksuite.families.user_data.examples import Examples
from tasksuite.inference.answers import Answers, create_answers
from tasksuite.inference.input_reading import get_verdict_names
from tasksuite.inference.support_set import SupportSet, group_indices
from tasksuite.protocol import Answer, Family, FormatsAnswers, Learner, Query, get_capability
from tasksuite.protocol.runner import map_tensors
from tasksuite.runs.learner_probe import probe_learner
from tasksuite.sampling.embedding_cache import BATCH_VALUE_COUNT
from tasksuite.sampling.pools import LazyItems
from tasksuite.scoring.scorer import use_eval_mode
from tasksuite.wrappers.descriptions import encode_class_names

_MIN_QUERY_BATCH_SIZE = 16
_MAX_QUERY_BATCH_SIZE = 1024


class AdaptedTask(NamedTuple):
    """The result of adapting to one task."""

    state: Any  # The learner's state after the task's support.
    class_names: list[str]  # The name of each way; empty in regression.


class AdaptedLearner:
    """A learner together with one fixed support. It adapts to each task when first queried, and caches the state."""

    def __init__(self, learner: Learner[Any], family: Family, support: SupportSet, device: torch.device) -> None:
        self.support = support
        self._learner = learner
        self._family = family
        self._target_space = family.spec.targets
        self._device = device
        self._adapted_tasks: dict[str, AdaptedTask] = {}

    def stack_descriptions(self, class_names: list[str]) -> Tensor:
        """Return the descriptions of `class_names`, of shape `class ...`. A class without one uses its name as text.

        Raises:
            UsageError: If a class has no description, and the learner's descriptions are not text.
        """
        undescribed_names = [name for name in class_names if name not in self.support.descriptions]
        if undescribed_names and not isinstance(self._learner.spec.descriptions, spaces.Text):
            raise UsageError(
                f"This run needs the attributes of {undescribed_names[0]!r}. Give their table, as in --classes FILE."
            )
        name_descriptions = dict(zip(undescribed_names, encode_class_names(undescribed_names), strict=True))
        descriptions = {**self.support.descriptions, **name_descriptions}
        return pad_sequence([descriptions[name] for name in class_names], batch_first=True)

    def answer_queries(
        self, queries: Examples, rows_by_task: Mapping[str, list[int]], embeddings: Tensor | LazyItems
    ) -> Answers:
        """Answer each query from the support of its task.

        Args:
            queries: The queries, which provide their names and warnings.
            rows_by_task: The indices of each task's queries.
            embeddings: The embedding of each query, on the CPU.

        Raises:
            UsageError: If a classification task has only one class.
            DivergedError: If a prediction is not finite.
        """
        probe_learner(self._learner, self._family)
        support_rows = group_indices(self.support.tasks)
        # Among several tasks, one whose examples all have the same verdict should not prevent answering the others.
        one_class_tasks = []
        if isinstance(self._target_space, spaces.Verdict) and len(rows_by_task) > 1:
            labels = self.support.labels
            one_class_tasks = [task for task in rows_by_task if len({labels[row] for row in support_rows[task]}) == 1]
        answers: dict[int, Answer] = {}
        with use_eval_mode(self._learner.to(self._device)):
            first_embedding = embeddings.index_select(0, torch.tensor([0]))
            batch_size = 16 * BATCH_VALUE_COUNT // first_embedding.numel()
            batch_size = max(_MIN_QUERY_BATCH_SIZE, min(_MAX_QUERY_BATCH_SIZE, batch_size))
            for task, rows in rows_by_task.items():
                if task not in self._adapted_tasks:
                    self._adapted_tasks[task] = self._adapt_to_task(
                        task, support_rows.get(task, []), first_embedding[:0], allows_one_class=bool(one_class_tasks)
                    )
                for batch in torch.tensor(rows).split(len(rows) if self._learner.transductive else batch_size):
                    answers |= self._answer_batch(queries, task, batch.tolist(), embeddings.index_select(0, batch))

        notes = list(queries.warnings)
        unsolved_count = sum(answer.program == "" for answer in answers.values())
        if unsolved_count:
            notes.append(
                f"For {unsolved_count:,} queries the learner found no program that fits the support and runs on the "
                "query."
            )
        if one_class_tasks:
            notes.append(
                f"The examples of {len(one_class_tasks):,} tasks, such as {one_class_tasks[0]}, have one verdict, so "
                "their answers are less reliable."
            )
        return Answers(tuple(answers[row] for row in range(len(queries))), tuple(notes))

    def compute_adapted_task(self, task: str, empty_embeddings: Tensor) -> AdaptedTask:
        """Adapt to `task`. `empty_embeddings`, of shape `0 ...`, gives the embeddings' shape if it has no examples.

        Raises:
            UsageError: If a classification task has only one class.
        """
        probe_learner(self._learner, self._family)
        rows = group_indices(self.support.tasks).get(task, [])
        with use_eval_mode(self._learner.to(self._device)):
            return self._adapt_to_task(task, rows, empty_embeddings, allows_one_class=False)

    def _adapt_to_task(
        self, task: str, rows: list[int], empty_embeddings: Tensor, allows_one_class: bool
    ) -> AdaptedTask:
        is_classification = isinstance(self._target_space, spaces.Choice)
        class_names = self.support.list_task_classes(rows) if is_classification else []
        if len(class_names) == 1 and not allows_one_class:
            subject = f"The examples of {task}" if task else "The examples"
            raise UsageError(f"{subject} are all of the class {class_names[0]!r}. Add another class.")
        class_names = list(get_verdict_names(self._target_space)) or class_names
        descriptions = self.stack_descriptions(class_names) if self._learner.traits.takes_descriptions else None
        evidence = self.support.create_evidence(task, rows, class_names, descriptions, empty_embeddings)
        state = self._learner.init(torch.zeros(1, dtype=torch.int64, device=self._device))
        return AdaptedTask(self._learner.observe(state, self._move_to_device(evidence)), class_names)

    def _answer_batch(self, queries: Examples, task: str, rows: list[int], embeddings: Tensor) -> dict[int, Answer]:
        state, class_names = self._adapted_tasks[task]
        item_mask = torch.ones(1, len(rows), dtype=torch.bool)
        way_mask = torch.ones(1, len(class_names), dtype=torch.bool)
        prediction = self._learner.predict(state, self._move_to_device(Query(embeddings[None], item_mask, way_mask)))
        prediction = map_tensors(Tensor.cpu, prediction)
        answers = None
        formatter = get_capability(self._family, FormatsAnswers)
        if formatter is not None and queries.given:
            answers = formatter.answers(prediction, queries.given.select_rows(rows))
        answers = answers or create_answers(prediction, self._target_space, class_names)
        input_names = [queries.inputs[row] if queries.kind == "texts" else queries.describe_row(row) for row in rows]
        return {row: answer.with_input(name) for row, answer, name in zip(rows, answers, input_names, strict=True)}

    def _move_to_device(self, message: Any) -> Any:
        return map_tensors(lambda tensor: tensor.to(self._device), message)
