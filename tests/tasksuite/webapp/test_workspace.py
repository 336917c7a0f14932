from io import BytesIO

import numpy as np
import pytest
from hypothesis import given, settings, strategies
from PIL import Image

import tasksuite as ts
from tasksuite.core.errors import DivergedError
from tasksuite.inference.predictor import Predictor
from tasksuite.readers.image_decoding import EncodedImage
from tasksuite.webapp.workspace import Workspace


def encode_image(image, image_format="png"):
    buffer = BytesIO()
    image.save(buffer, image_format)
    return EncodedImage(f"image.{image_format}", buffer.getvalue())


def create_upload(colour, size=(20, 20)):
    return encode_image(Image.new("RGB", size, colour))


def create_workspace():
    workspace = Workspace("nearest")
    for name in ("red", "blue"):
        workspace.add_images([create_upload(name)], workspace.add_class(name))
    return workspace


@pytest.fixture
def workspace():
    return create_workspace()


def get_ids(workspace, kind):
    return [entry["id"] for entry in workspace.state[kind]]


def save_predictor(workspace, directory):
    path = directory / "predictor.safetensors"
    path.write_bytes(workspace.serialize_predictor(workspace.state["revisionId"]))
    return path


def test_correction_changes_predictions(workspace):
    workspace.add_images([create_upload(colour) for colour in ((250, 0, 0), (140, 0, 120), (150, 0, 110))])
    image_ids = get_ids(workspace, "images")
    assert [image["prediction"][0] for image in workspace.state["images"][2:]] == ["red"] * 3
    assert workspace.state["suggestedImageId"] == image_ids[3]
    workspace.label_image(image_ids[3], get_ids(workspace, "classes")[1])
    assert workspace.state["images"][4]["prediction"][0] == "blue"


def test_saved_predictor_gives_same_probabilities(workspace, tmp_path):
    query = create_upload((150, 0, 110))
    assert Workspace(save_predictor(workspace, tmp_path)).classify_image(query) == workspace.classify_image(query)


def test_regression_run_is_refused():
    with pytest.raises(ts.UsageError, match="does not classify images"):
        Workspace(ts.train("line", "cnp", steps=1, options={"train.val_episodes": 2}))


@pytest.mark.parametrize(
    ("name", "message"),
    [(" RED ", "already a class “red”"), ("  ", "got 0"), ("x" * 201, "got 201"), ("a\0b", "control characters")],
    ids=["duplicate", "blank", "long", "control"],
)
def test_invalid_class_name_is_refused(workspace, name, message):
    with pytest.raises(ts.UsageError, match=message):
        workspace.add_class(name)
    with pytest.raises(ts.UsageError, match=message):
        workspace.rename_class(get_ids(workspace, "classes")[1], name)


def test_rename_keeps_examples_and_can_change_letter_case(workspace):
    workspace.rename_class(get_ids(workspace, "classes")[0], "RED")
    assert list(workspace.classify_image(create_upload("red"))) == ["RED", "blue"]


def test_saved_class_can_be_renamed_but_not_deleted(workspace, tmp_path):
    reopened = Workspace(save_predictor(workspace, tmp_path))
    blue_id, red_id = get_ids(reopened, "classes")
    reopened.rename_class(red_id, "warm")
    reopened.rename_class(blue_id, "red")
    with pytest.raises(ts.UsageError, match="cannot be deleted"):
        reopened.delete_class(red_id)
    answers = ts.predict(save_predictor(reopened, tmp_path), None, [Image.new("RGB", (9, 9), "blue")])
    assert list(answers[0].probabilities) == ["red", "warm"]


CHANGES = {
    "add_class": lambda workspace: workspace.add_class("green"),
    "rename_class": lambda workspace: workspace.rename_class(get_ids(workspace, "classes")[0], "green"),
    "delete_class": lambda workspace: workspace.delete_class(get_ids(workspace, "classes")[0]),
    "add_images": lambda workspace: workspace.add_images([create_upload("green")], get_ids(workspace, "classes")[0]),
    "label_image": lambda workspace: workspace.label_image(get_ids(workspace, "images")[0], None),
    "delete_image": lambda workspace: workspace.delete_image(get_ids(workspace, "images")[0]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_undo_restores_state_and_predictor(workspace, change, tmp_path):
    state = workspace.state
    query = create_upload((100, 90, 110))
    probabilities = workspace.classify_image(query)
    CHANGES[change](workspace)
    assert workspace.state != state
    workspace.undo_change(workspace.state["revisionId"])
    assert workspace.state == state
    assert Workspace(save_predictor(workspace, tmp_path)).classify_image(query) == probabilities


@pytest.mark.parametrize("change", CHANGES)
def test_failed_change_leaves_workspace_unchanged(workspace, change, monkeypatch):
    def raise_error(*arguments):
        raise DivergedError("Adaptation failed.")

    state = workspace.state
    with monkeypatch.context() as patch, pytest.raises(DivergedError):
        patch.setattr(Predictor, "with_embedded_examples", raise_error)
        CHANGES[change](workspace)
    workspace.add_class("other")
    workspace.undo_change(workspace.state["revisionId"])
    assert workspace.state == state


def test_batches_of_one_upload_are_undone_together(workspace):
    state = workspace.state
    for _ in range(3):
        workspace.add_images([create_upload("green")], upload_id="upload")
    assert workspace.state["undoDescription"] == "Added 3 images to Unlabelled."
    workspace.undo_change(workspace.state["revisionId"])
    assert workspace.state == state


def test_repeated_undo_request_is_refused(workspace):
    revision_id = workspace.state["revisionId"]
    workspace.undo_change(revision_id)
    with pytest.raises(ts.UsageError, match="out of date"):
        workspace.undo_change(revision_id)
    assert len(workspace.state["classes"]) == 2


def test_ids_of_another_workspace_match_nothing(workspace):
    previous = create_workspace()
    with pytest.raises(ts.UsageError, match="image no longer exists"):
        workspace.delete_image(get_ids(previous, "images")[0])
    with pytest.raises(ts.UsageError, match="class no longer exists"):
        workspace.delete_class(get_ids(previous, "classes")[0])


def test_unreadable_file_is_reported_and_others_are_added(workspace):
    errors = workspace.add_images([EncodedImage("notes.txt", b"words"), create_upload("green")])
    assert errors == ["notes.txt is damaged: it is not an image. Replace or remove it."]
    assert len(workspace.state["images"]) == 3


def create_16_bit_upload(maximum):
    return encode_image(Image.fromarray(np.linspace(0, maximum, 400).reshape(20, 20).astype(np.uint16)))


def test_value_range_covers_whole_upload(workspace):
    assert workspace.add_images([create_16_bit_upload(200), create_16_bit_upload(60_000)]) == []
    embeddings = [workspace.get_image(image_id).embedding for image_id in get_ids(workspace, "images")[2:]]
    assert [embedding.max().item() for embedding in embeddings] == pytest.approx([200 / 65535, 60 / 65.535], rel=0.05)


def test_undo_discards_value_range_of_undone_upload(workspace):
    workspace.add_images([create_16_bit_upload(200)])
    workspace.undo_change(workspace.state["revisionId"])
    assert workspace.add_images([create_16_bit_upload(60_000)]) == []
    assert workspace.get_image(get_ids(workspace, "images")[-1]).embedding.max() <= 1


@pytest.mark.parametrize("fit", ["crop", "pad", "squeeze"])
@pytest.mark.parametrize("size", [(3000, 1), (1, 3000), (1, 1)])
def test_extreme_aspect_ratio_reaches_saved_predictor(size, fit, tmp_path):
    workspace = Workspace("nearest", {"family.fit": fit})
    for name in ("red", "blue"):
        assert workspace.add_images([create_upload(name, size)], workspace.add_class(name)) == []
    assert ts.load_predictor(save_predictor(workspace, tmp_path)).classes == ["blue", "red"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("image_format", ["png", "jpeg", "gif", "tiff", "bmp", "webp"])
def test_corrupt_file_is_added_or_reported(workspace, image_format):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 6, 3), np.uint8)
    content = encode_image(Image.fromarray(pixels), image_format).content

    @settings(max_examples=40, deadline=None, derandomize=True, database=None)
    @given(strategies.integers(0, len(content) - 1), strategies.binary(max_size=1), strategies.booleans())
    def upload_corrupt_file(offset, replacement, truncate):
        tail = b"" if truncate else content[offset + 1 :]
        errors = workspace.add_images([EncodedImage("corrupt", content[:offset] + replacement + tail)])
        assert len(workspace.state["images"]) + len(errors) == 3
        if not errors:
            workspace.undo_change(workspace.state["revisionId"])

    upload_corrupt_file()
