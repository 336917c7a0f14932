"""The predictor: a learner adapted to a user's examples, which answers in their class names and units."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from os import PathLike
from pathlib import Path, PurePath
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from tasksuite import spaces
from tasksuite.core import atomic_io
from tasksuite.core.errors import UsageError
from tasksuite.core.terminal import escape_controls
from tasksuite.families.user_data import schemas
from tasksuite.families.user_data.capabilities import HasMetadata
from tasksuite.families.user_data.examples import ColumnRoles, Examples
from tasksuite.families.user_data.family import get_input_metadata
from tasksuite.families.user_data.input_leaks import validate_inputs
from tasksuite.families.user_data.preprocessors import complete_preprocessor, list_input_warnings, to_format_1
from tasksuite.inference.adapted_learner import AdaptedLearner
from tasksuite.inference.answers import Answers
from tasksuite.inference.export import export_task, validate_export_path, validate_exportable_family
from tasksuite.inference.export_inputs import create_program_input
from tasksuite.inference.input_embedding import InputEmbedder
from tasksuite.inference.input_reading import is_empty_source, read_queries, read_support, read_targets
from tasksuite.inference.predictor_file import (
    PredictorMetadata,
    create_predictor_record,
    read_predictor_file,
    validate_predictor_path,
)
from tasksuite.inference.support_set import UNNAMED_TASK, SupportSet
from tasksuite.inference.task_assignment import assign_example_tasks, group_queries_by_task, select_task
from tasksuite.options import as_dict, replace_options
from tasksuite.protocol import ReadsFiles, get_capability
from tasksuite.readers.name_matching import match_spellings
from tasksuite.readers.table_schema import TableSchema
from tasksuite.runs import factory, migrations, models, records
from tasksuite.runs.records import CodePaths, Run
from tasksuite.wrappers.chain import get_wrapper_options
from tasksuite.wrappers.descriptions import parse_class_descriptions

FORMAT = migrations.FORMAT
_WEIGHT_PREFIX = "learner."


class Predictor:
    """A learner adapted to your examples. `tasksuite.adapt` and `tasksuite.load_predictor` return one.

    If the examples have a task column, the learner adapts to each task separately.

    Attributes:
        learner: The learner, whose weights adaptation does not change.
        notes: Warnings about the examples that were added.
    """

    def __init__(self, run: Run, member: str, roles: ColumnRoles, device: str = "auto") -> None:
        family = run.mixture.families[member]
        self.learner = models.get_learner(run.learner, family)
        self.notes: list[str] = []
        self._run = run
        self._member = member
        self._family = family
        self._roles = roles
        self._device = factory.resolve_device(device)
        metadata = get_input_metadata(family)
        self._preprocessor = metadata.inputs
        self._table_schema = metadata.table_schema
        self._target_space = family.spec.targets
        self._is_classifier = isinstance(self._target_space, spaces.Choice)
        self._reader = get_capability(family, ReadsFiles)
        self._embedder = InputEmbedder(self.learner, family, self._device)
        self._set_support(SupportSet())

    @property
    def _support(self) -> SupportSet:
        return self._adapted_learner.support

    def _set_support(self, support: SupportSet) -> None:
        """Replace the support set, which discards the learner's cached adaptation to each task."""
        self._adapted_learner = AdaptedLearner(self.learner, self._family, support, self._device)

    @property
    def classes(self) -> list[str]:
        """The sorted names of the classes that have an example or a description. It is empty in regression."""
        return self._support.class_names

    @property
    def input_columns(self) -> list[str]:
        """The columns that a table of queries must have. It is empty if the inputs are not columns."""
        return schemas.list_input_columns(self._table_schema, self._preprocessor)

    @property
    def is_single_task_image_classifier(self) -> bool:
        """Whether it classifies images and has at most one task, as `tasksuite.teach` requires."""
        has_one_task = len(set(self._support.tasks)) < 2
        return self._target_space == spaces.Choice() and self._preprocessor.kind == "pictures" and has_one_task

    @property
    def _task_hint(self) -> str:
        """The phrase by which an error message tells the user how to specify each example's task."""
        if self._reader is not None:
            return "to name each one's task"
        return f"the column {self._roles.task!r}" if self._roles.task else "`task`"

    def __repr__(self) -> str:
        contents = f"{len(self._support.tasks)} examples"
        if self._is_classifier:
            contents += f" of {len(self.classes)} classes"
        return escape_controls(f"Predictor({self._run.record.learner}, {contents})")

    def add(self, support: Any, **roles: Any) -> Self:
        """Add labelled examples, of existing or new classes. If it raises, the predictor is unchanged.

        Args:
            support: The examples, in any form that `tasksuite.adapt` accepts.
            **roles: Column roles, such as `label="species"`, that override the run's for these examples.

        Returns:
            This predictor.

        Raises:
            UsageError: If the examples cannot be read, or do not suit the learner or the existing examples.
        """
        return self.add_examples(read_support(support, self._roles, roles, self._family, self.input_columns))

    def add_examples(self, examples: Examples) -> Self:
        """Add labelled examples that have already been read. See `add`."""
        examples = schemas.apply_table_schema(examples, self._table_schema, self._preprocessor)
        if self._is_classifier and examples.labels is None:
            raise UsageError("This learner predicts classes, so it needs family.label.")
        if not self._is_classifier and examples.values is None:
            raise UsageError("This learner predicts values, so it needs family.target.")
        rows, warnings = examples.find_complete_rows()
        tasks = assign_example_tasks(examples, rows, self._support.tasks, self._task_hint)
        labels = [] if examples.labels is None else list(examples.labels[rows])
        if not examples.has_case_sensitive_labels:
            labels = match_spellings(self.classes, labels)
        self._validate_ways(self._support.with_examples({}, tasks, labels).count_max_ways())

        tensors = {} if examples.values is None else {"y": read_targets(examples, rows, self._target_space)}
        preprocessor = self._preprocessor
        if examples.kind != "ready":
            preprocessor = complete_preprocessor(preprocessor, examples, rows)
        tensors["x"] = self._embedder.embed_examples(examples, preprocessor, rows)
        if get_capability(self._family, HasMetadata) is not None:
            warnings += validate_inputs(examples, rows, preprocessor, is_support=True)
        warnings += list_input_warnings(preprocessor, examples)
        table_schema = schemas.extend_table_schema(self._table_schema, examples, rows, preprocessor)

        self._set_support(self._support.with_examples(tensors, tasks, labels))
        self._preprocessor = preprocessor
        self._table_schema = table_schema
        self.notes += examples.warnings + warnings
        return self

    def _validate_ways(self, ways: int) -> None:
        max_ways = self.learner.max_ways
        if max_ways and ways > max_ways:
            raise UsageError(
                f"There are {ways} classes, but this run takes {max_ways}. Train with learner.max_ways={ways}."
            )

    def describe(self, classes: str | PathLike[str] | Iterable[str]) -> Self:
        """Add classes that have a description instead of examples. They belong to every task.

        Args:
            classes: The class names, or the path of a table of their descriptions.

        Returns:
            This predictor.

        Raises:
            UsageError: If the learner does not read descriptions, or `classes` does not match those it was trained on.
        """
        space = self.learner.spec.descriptions
        if space is None or not self.learner.traits.takes_descriptions:
            raise UsageError(
                "This learner needs examples of each class. To use descriptions instead, train a run of zero-shot."
            )
        training_source = get_wrapper_options(self._family).descriptions
        support = self._support
        for name, description in parse_class_descriptions(classes, space, training_source).items():
            (class_name,) = match_spellings(support.class_names, [name])
            support = support.with_description(class_name, description)
        self._set_support(support)
        return self

    def add_unlabelled(self, inputs: Any, task: Any = None) -> Self:
        """Add examples whose classes are unknown, for a semi-supervised learner.

        Args:
            inputs: The examples, in any form that `predict` accepts. An empty directory only adds a warning.
            task: The task of each example, if the support has several and `inputs` has no task column.

        Returns:
            This predictor.

        Raises:
            UsageError: If the examples cannot be read, or the learner would ignore them.
        """
        if is_empty_source(inputs):
            self.notes.append("Found no unlabelled examples to read, so only the labelled examples are used.")
            return self
        if not (self._is_classifier and self.learner.takes_unlabelled):
            raise UsageError(
                "This learner would ignore unlabelled examples. For classes, use soft-kmeans or transformer, or give "
                "a protonet the option learner.refine=1."
            )
        examples = self._read_queries(inputs, task)
        tasks_by_row = {row: name for name, rows in self._group_queries(examples).items() for row in rows}
        embeddings = self._embedder.embed_examples(examples, self._preprocessor)
        examples.warnings += list_input_warnings(self._preprocessor, examples)
        tasks = [tasks_by_row[row] for row in range(len(examples))]
        self._set_support(self._support.with_unlabelled_examples(embeddings, tasks))
        self.notes += examples.warnings
        return self

    def predict(self, query: Any, task: Any = None) -> Answers:
        """Predict the class or value of each query.

        Args:
            query: A directory, an image, a table, a data frame, an array, or a list of paths, images or texts.
            task: The task of each query, if the support has several and `query` has no task column.

        Returns:
            One answer for each query, in order.

        Raises:
            UsageError: If the queries cannot be read, or a query's task has no examples or only one class.
            DivergedError: If a prediction is not finite.
        """
        queries = self._read_queries(query, task)
        rows_by_task = self._group_queries(queries)
        embeddings = self._embedder.embed_queries(queries, self._preprocessor)
        queries.warnings += list_input_warnings(self._preprocessor, queries)
        return self._adapted_learner.answer_queries(queries, rows_by_task, embeddings)

    def _read_queries(self, source: Any, task: Any) -> Examples:
        if self._reader is not None:
            if task is not None:
                raise UsageError(
                    "In this family's layout, each example names its own task. Remove the argument `task`."
                )
            return Examples.from_given(source, self._reader.read(source, answered=False))
        examples = read_queries(source, self._roles, task, self.input_columns, self._preprocessor)
        return schemas.apply_table_schema(examples, self._table_schema, self._preprocessor)

    def _group_queries(self, queries: Examples) -> dict[str, list[int]]:
        return group_queries_by_task(queries, self._support.tasks, self._task_hint)

    def embed_inputs(self, inputs: Any, fit: bool = False) -> Tensor:
        """Embed inputs, for a caller that caches embeddings because its support keeps changing.

        Args:
            inputs: The inputs, in any form that `predict` accepts.
            fit: Whether they count as a support. If so, and the run has no range of pixel values for scaling images,
                that range is fitted to them and retained.

        Returns:
            Shape `item ...`, on the CPU.
        """
        examples = self._read_queries(inputs, None)
        preprocessor = self._preprocessor
        if fit:
            preprocessor = complete_preprocessor(preprocessor, examples, np.arange(len(examples)))
        embeddings = self._embedder.embed_examples(examples, preprocessor)
        self._preprocessor = preprocessor
        return embeddings

    def with_embedded_examples(self, embeddings: Sequence[Tensor], labels: list[str]) -> Predictor:
        """Return a copy of this single-task predictor with further examples: `embeddings`, of the classes `labels`.

        The embeddings must come from `embed_inputs`.
        """
        tensors = {"x": torch.stack(list(embeddings))} if embeddings else {}
        task = next(iter(self._support.tasks), UNNAMED_TASK)
        return self._with_support(self._support.with_examples(tensors, [task] * len(embeddings), labels))

    def with_renamed_classes(self, new_names: Mapping[str, str]) -> Predictor:
        """Return a copy in which each class that is a key of `new_names` has the corresponding name."""
        return self._with_support(self._support.with_renamed_classes(new_names))

    def _with_support(self, support: SupportSet) -> Predictor:
        predictor = copy(self)
        predictor._set_support(support)
        return predictor

    def predict_from_embeddings(self, embeddings: Tensor) -> Answers:
        """Answer the queries whose `embeddings`, of shape `item ...`, came from `embed_inputs`."""
        queries = Examples("the images", "ready", embeddings, str)
        return self._adapted_learner.answer_queries(queries, self._group_queries(queries), embeddings.cpu())

    def save(self, path: str | PathLike[str]) -> None:
        """Write the weights, the preprocessing and the examples' embeddings to one file, for `load_predictor`.

        Args:
            path: A new file, or an existing predictor to replace.

        Raises:
            UsageError: If `path` holds anything other than a predictor, or cannot be written.
        """
        validate_predictor_path(Path(path))
        atomic_io.write_file(Path(path), self.to_bytes())

    def export(self, path: str | PathLike[str], task: Any = None) -> None:
        """Write a `torch.export` program that gives the answers of `predict`, and needs only PyTorch.

        The program holds the preprocessing, the weights and the adapted state, on the CPU. It takes one tensor with a
        dynamic batch size. It returns probabilities of shape `batch class`, or a mean and a standard deviation of shape
        `batch target`. The archive's extra file `metadata.json` describes the input and names the outputs.

        Args:
            path: A new `.pt2` file, or an unmodified export to replace.
            task: The name of the task to export, if the support has several.

        Raises:
            UsageError: If `path` holds another file, the predictor cannot be traced, or the program's answers differ
                from those of `predict` at batch size 1 or 7. Nothing is written then.
        """
        path = Path(path).expanduser()
        validate_export_path(path)
        validate_exportable_family(self._family)
        task_name = select_task(task, self._support.tasks)
        schema = self._table_schema or TableSchema()
        program_input = create_program_input(self._preprocessor, schema)

        cpu_predictor = copy(self)
        cpu_predictor._device = torch.device("cpu")
        cpu_predictor._embedder = InputEmbedder(self.learner, self._family, cpu_predictor._device)
        cpu_predictor._set_support(self._support)
        example = program_input.create_example(1, torch.Generator().manual_seed(0))
        empty_embeddings = cpu_predictor.embed_inputs(program_input.convert_to_queries(example))[:0]
        adapted_task = cpu_predictor._adapted_learner.compute_adapted_task(task_name, empty_embeddings)

        def predict_queries(queries: Any) -> Answers:
            return cpu_predictor.predict(queries, None if task is None else [task_name] * len(queries))

        metadata = {"learner": PurePath(self._run.record.learner).name, "task": task_name or None}
        export_task(path, self.learner, adapted_task, program_input, schema, predict_queries, metadata)

    def to_bytes(self) -> bytes:
        """Return the content of the file that `save` writes."""
        support = self._support
        metadata = PredictorMetadata(
            predictor=FORMAT,
            record=create_predictor_record(self._run),
            member=self._member,
            roles=as_dict(self._roles),
            tasks=support.tasks,
            labels=support.labels,
            unlabelled=support.unlabelled_tasks,
            described=list(support.descriptions),
            preprocessor=self._preprocessor,
            table_schema=self._table_schema,
        )
        tensors = {_WEIGHT_PREFIX + name: tensor for name, tensor in self._run.learner.state_dict().items()}
        tensors |= support.tensors
        if metadata.described:
            tensors["descriptions"] = self._adapted_learner.stack_descriptions(metadata.described)
        return atomic_io.serialize_tensors(tensors, metadata.model_dump_json())

    def _restore_examples(self, metadata: PredictorMetadata, tensors: dict[str, Tensor]) -> None:
        """Restore the support set, the preprocessor and the table schema from a saved predictor's file."""
        descriptions = dict(zip(metadata.described, tensors.pop("descriptions", ()), strict=True))
        self._set_support(SupportSet(tensors, metadata.tasks, metadata.labels, metadata.unlabelled, descriptions))
        self._preprocessor = metadata.preprocessor or to_format_1(self._preprocessor)
        self._table_schema = metadata.table_schema
        if metadata.unlabelled and not self.learner.takes_unlabelled:
            self.notes.append(
                f"With these options the learner ignores its {len(metadata.unlabelled):,} unlabelled examples."
            )


def load_predictor(
    path: str | PathLike[str], code: CodePaths = (), options: Mapping[str, Any] | None = None
) -> Predictor:
    """Load a predictor that `Predictor.save` wrote. It needs neither the run nor any data.

    Args:
        path: The predictor's file.
        code: The Python files that loading may execute, if the learner or backbone is defined in one.
        options: `train.device`, and `learner.KEY` options that leave the weights' shapes unchanged.

    Returns:
        The predictor, with its examples.

    Raises:
        UsageError: If the file is missing, damaged or of a newer format, or needs a file that is not in `code`.
    """
    tensors, metadata = read_predictor_file(Path(path).expanduser())
    overrides = dict(options or {})
    device = overrides.pop("train.device", "auto")
    weight_keys = [key for key in tensors if key.startswith(_WEIGHT_PREFIX)]
    weights = {key.removeprefix(_WEIGHT_PREFIX): tensors.pop(key) for key in weight_keys}
    run = records.restore_run(metadata.record, weights, code, overrides)
    predictor = Predictor(run, metadata.member, replace_options(ColumnRoles(), metadata.roles, "family"), device)
    predictor._restore_examples(metadata, tensors)
    return predictor
