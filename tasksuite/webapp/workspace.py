"""The classes and images of a teaching page, and the predictor that they define. It has no HTTP dependency."""

import unicodedata
from collections import deque
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import uuid4

import torch
from PIL import Image
from torch import Tensor

from tasksuite.core import registry
from tasksuite.core.errors import UsageError
from tasksuite.inference.adaptation import create_image_predictor
from tasksuite.inference.predictor import Predictor
from tasksuite.protocol import Query
from tasksuite.readers.image_decoding import EncodedImage
from tasksuite.readers.name_matching import fold_name
from tasksuite.runs.candidates import ModelSource
from tasksuite.runs.records import CodePaths
from tasksuite.webapp.uploads import ImageRecord, read_uploads
from tasksuite.wrappers import active

MAX_IMAGES = 2000
MAX_CLASSES = 100
MAX_NAME_LENGTH = 200
MAX_UNDO_STEPS = 100

Probabilities = dict[str, float]  # By class name, in descending order.


def _create_id() -> str:
    """Return an ID that no other workspace uses, so that a page left open across a restart matches nothing."""
    return uuid4().hex


@dataclass(frozen=True)
class Revision:
    """The contents of a workspace after one change. Its mappings are never mutated."""

    base_predictor: Predictor  # Has no examples from the page, but has any value ranges fitted on its uploads.
    class_names: Mapping[str, str]  # by class ID
    images: Mapping[str, ImageRecord]  # by image ID
    description: str = ""  # of the change
    upload_id: str | None = None  # Consecutive changes with the same one are undone together.
    id: str = field(default_factory=_create_id, init=False)  # `replace` creates a new one.

    def apply_change(self, description: str, upload_id: str | None = None, **fields: Any) -> Revision:
        """Return the next revision, in which `fields` are replaced."""
        return replace(self, description=description, upload_id=upload_id, **fields)


class Workspace:
    """An editable set of classes and images, with undo. A change that raises leaves it as it was.

    Calls must not overlap, but `state` can be read at any time.

    Args:
        model_source: A run on images, a learner that needs no training, or the path of a saved predictor.
        options: As for `adapt`.
        code: As for `adapt`.

    Attributes:
        state: Everything that the page shows, as JSON values.

    Raises:
        UsageError: If `model_source` does not classify images.
    """

    state: dict[str, Any]

    def __init__(
        self, model_source: ModelSource, options: Mapping[str, Any] | None = None, code: CodePaths = ()
    ) -> None:
        base_predictor = create_image_predictor(model_source, options, code)
        base_predictor.embed_inputs([Image.new("RGB", (8, 8))])  # Loads a pretrained model before the first request.
        self._id = _create_id()
        self._title = registry.get_display_name(model_source) if isinstance(model_source, str) else "a learner"
        self._saved_class_names = {_create_id(): name for name in base_predictor.classes}
        self._history: deque[Revision] = deque(maxlen=MAX_UNDO_STEPS)
        self._activate(Revision(base_predictor, self._saved_class_names, {}), can_undo=False)

    def add_class(self, name: str) -> str:
        """Add a class with no examples, and return its ID."""
        name = self._validate_class_name(name)
        max_classes = min(MAX_CLASSES, self._predictor.learner.max_ways or MAX_CLASSES)
        if len(self._revision.class_names) >= max_classes:
            raise UsageError(f"This page takes at most {max_classes} classes with this learner. Delete one first.")
        class_id = _create_id()
        class_names = {**self._revision.class_names, class_id: name}
        self._commit(self._revision.apply_change(f"Added the class “{name}”.", class_names=class_names))
        return class_id

    def rename_class(self, class_id: str, name: str) -> None:
        """Rename a class, which keeps its examples."""
        previous_name = self._get_class_name(class_id)
        name = self._validate_class_name(name, class_id)
        if name != previous_name:
            class_names = {**self._revision.class_names, class_id: name}
            self._commit(
                self._revision.apply_change(f"Renamed “{previous_name}” to “{name}”.", class_names=class_names)
            )

    def delete_class(self, class_id: str) -> None:
        """Delete a class. Its examples become unlabelled."""
        name = self._get_class_name(class_id)
        if class_id in self._saved_class_names:
            raise UsageError(f"The class “{name}” has examples in the saved predictor, so it cannot be deleted.")
        class_names = dict(self._revision.class_names)
        del class_names[class_id]
        images = {
            image_id: replace(image, class_id=None) if image.class_id == class_id else image
            for image_id, image in self._revision.images.items()
        }
        self._commit(
            self._revision.apply_change(f"Deleted the class “{name}”.", class_names=class_names, images=images)
        )

    def add_images(
        self, uploads: Sequence[EncodedImage], class_id: str | None = None, upload_id: str | None = None
    ) -> list[str]:
        """Add the uploads that can be read.

        Args:
            uploads: Image files.
            class_id: Their class, or None to leave them unlabelled.
            upload_id: Identifies the batches of one upload, which are undone together.

        Returns:
            An error message for each upload that was not added.

        Raises:
            UsageError: If the class does not exist, or the workspace would exceed `MAX_IMAGES`.
        """
        destination = "Unlabelled" if class_id is None else f"“{self._get_class_name(class_id)}”"
        images = dict(self._revision.images)
        if len(images) + len(uploads) > MAX_IMAGES:
            raise UsageError(
                f"The page has {len(images):,} of at most {MAX_IMAGES:,} images, so it cannot take {len(uploads):,} "
                "more. For larger sets, use tasksuite predict."
            )
        base_predictor = copy(self._revision.base_predictor)  # Reading the uploads may fit its value ranges.
        records, errors = read_uploads(base_predictor, uploads)
        if not records:
            return errors
        images |= {_create_id(): replace(record, class_id=class_id) for record in records}
        continues_upload = upload_id is not None and upload_id == self._revision.upload_id and bool(self._history)
        previous = self._history[-1] if continues_upload else self._revision
        added_count = len(images) - len(previous.images)
        noun = "image" if added_count == 1 else "images"
        description = f"Added {added_count:,} {noun} to {destination}."
        revision = self._revision.apply_change(description, upload_id, images=images, base_predictor=base_predictor)
        if continues_upload:
            self._activate(revision, can_undo=True)
        else:
            self._commit(revision)
        return errors

    def label_image(self, image_id: str, class_id: str | None) -> None:
        """Make an image an example of a class, or with None make it unlabelled."""
        image = self.get_image(image_id)
        if class_id is None:
            description = f"Removed the label of {image.name}."
        else:
            description = f"Labelled {image.name} as “{self._get_class_name(class_id)}”."
        if class_id != image.class_id:
            images = {**self._revision.images, image_id: replace(image, class_id=class_id)}
            self._commit(self._revision.apply_change(description, images=images))

    def delete_image(self, image_id: str) -> None:
        """Delete an image, whether or not it has a label."""
        name = self.get_image(image_id).name
        images = dict(self._revision.images)
        del images[image_id]
        self._commit(self._revision.apply_change(f"Deleted {name}.", images=images))

    def undo_change(self, revision_id: str) -> None:
        """Undo the latest change, provided that it is the one that produced `revision_id`."""
        self._require_revision(revision_id)
        if not self._history:
            raise UsageError("There is no change to undo.")
        self._activate(self._history[-1], can_undo=len(self._history) > 1)
        self._history.pop()

    def get_image(self, image_id: str) -> ImageRecord:
        """Return an image of the current revision, or raise a `UsageError`."""
        image = self._revision.images.get(image_id)
        if image is None:
            raise UsageError("The selected image no longer exists. Select another image.")
        return image

    def classify_image(self, upload: EncodedImage) -> Probabilities:
        """Return the class probabilities of `upload` without adding it, or {} if under two classes have examples."""
        return _predict_probabilities(self._predictor, self._predictor.embed_inputs([upload]))[0]

    def serialize_predictor(self, revision_id: str) -> bytes:
        """Return the content of a predictor file, provided that `revision_id` is the current revision."""
        self._require_revision(revision_id)
        if not _can_predict(self._predictor):
            raise UsageError(
                "Cannot save the predictor: it needs examples of at least two classes, and has examples of "
                f"{len(self._predictor.classes)}. Add an image to each class."
            )
        return self._predictor.to_bytes()

    def _require_revision(self, revision_id: str) -> None:
        """Raise a `UsageError` unless `revision_id`, which the page last received, is the current revision."""
        if revision_id != self._revision.id:
            raise UsageError("The page was out of date, so nothing was done. Check it and try again.")

    def _get_class_name(self, class_id: str) -> str:
        if class_id not in self._revision.class_names:
            raise UsageError("The selected class no longer exists. Select another class.")
        return self._revision.class_names[class_id]

    def _validate_class_name(self, name: str, class_id: str | None = None) -> str:
        """Return `name` with its whitespace normalised, if no class other than `class_id` has it."""
        name = " ".join(name.split())
        if not 0 < len(name) <= MAX_NAME_LENGTH:
            raise UsageError(f"A class name needs 1 to {MAX_NAME_LENGTH} characters; got {len(name):,}.")
        if any(unicodedata.category(character) == "Cc" for character in name):
            raise UsageError(f"A class name cannot contain control characters; got {name!r}.")
        for other_id, other_name in self._revision.class_names.items():
            if other_id != class_id and fold_name(other_name) == fold_name(name):
                raise UsageError(f"There is already a class “{other_name}”.")
        return name

    def _commit(self, revision: Revision) -> None:
        """Make `revision` current, and push the previous one onto the undo history."""
        previous = self._revision
        self._activate(revision, can_undo=True)
        self._history.append(previous)

    def _activate(self, revision: Revision, can_undo: bool) -> None:
        """Make `revision` current. Everything that can fail runs before the first assignment."""
        new_names = {name: revision.class_names[class_id] for class_id, name in self._saved_class_names.items()}
        examples = [(image.embedding, image.class_id) for image in revision.images.values() if image.class_id]
        predictor = revision.base_predictor.with_renamed_classes(new_names).with_embedded_examples(
            [embedding for embedding, _ in examples], [revision.class_names[class_id] for _, class_id in examples]
        )
        state = self._describe_revision(revision, predictor, can_undo)
        self._revision = revision
        self._predictor = predictor
        self.state = state

    def _describe_revision(self, revision: Revision, predictor: Predictor, can_undo: bool) -> dict[str, Any]:
        """Return the page's JSON state: the classes, the images with their predictions, and the image to label next."""
        records = list(revision.images.values())
        probabilities: list[Probabilities] = [{}] * len(records)
        suggested_id = None
        if any(image.class_id is None for image in records):
            embeddings = torch.stack([image.embedding for image in records])
            probabilities = _predict_probabilities(predictor, embeddings)
            is_labelled = [image.class_id is not None for image in records]
            class_coverage = len(predictor.classes) / max(1, len(revision.class_names))
            suggested_index = _select_next_image(embeddings, is_labelled, probabilities, class_coverage)
            suggested_id = list(revision.images)[suggested_index]
        images = [
            {"id": image_id, "name": image.name, "classId": image.class_id, "prediction": next(iter(row.items()), None)}
            for (image_id, image), row in zip(revision.images.items(), probabilities, strict=True)
        ]
        classes = [
            {"id": class_id, "name": name, "saved": class_id in self._saved_class_names}
            for class_id, name in revision.class_names.items()
        ]
        return {
            "workspaceId": self._id,
            "revisionId": revision.id,
            "title": self._title,
            "classes": classes,
            "images": images,
            "suggestedImageId": suggested_id,
            "canPredict": _can_predict(predictor),
            "undoDescription": revision.description if can_undo else None,
        }


def _can_predict(predictor: Predictor) -> bool:
    return len(predictor.classes) > 1


def _predict_probabilities(predictor: Predictor, embeddings: Tensor) -> list[Probabilities]:
    if not _can_predict(predictor):
        return [{}] * len(embeddings)
    return [answer.probabilities or {} for answer in predictor.predict_from_embeddings(embeddings)]


def _select_next_image(
    embeddings: Tensor, is_labelled: list[bool], probabilities: list[Probabilities], class_coverage: float
) -> int:
    """Return the index of the unlabelled image that the user should label next.

    The active-learning rule is `diverse` while some class has no example, and `uncertain` afterwards. `class_coverage`
    is the fraction of the classes that have an example.
    """
    labelled_mask = torch.tensor([is_labelled])
    probability_matrix = torch.tensor([[list(row.values()) or [1.0] for row in probabilities]])
    distances = active.compute_distances(embeddings[None])
    features = active.compute_item_features(
        distances, labelled_mask, probability_matrix, 0.5, torch.tensor([class_coverage])
    )
    query = Query(torch.stack(features, -1)[:, None], labelled_mask[:, :1], labelled_mask)
    rule = active.SelectionRule("uncertain" if probabilities[0] and class_coverage == 1 else "diverse")
    return int(rule.predict(torch.zeros(1, dtype=torch.int64), query).point())
