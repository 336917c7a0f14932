"""The segmentation family, its mask reader, and predictions on a user's images."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import tasksuite as ts
from tasksuite.agents.dense.feature_maps import segment_by_colour
from tasksuite.agents.networks import hubs
from tasksuite.applied import masks
from tasksuite.applied.segmentation import sample_annotations

pytestmark = pytest.mark.slow

TRAIN_OPTIONS = {"train.val_episodes": 4, "train.tasks": 4}


@given(st.integers(0, 999), st.integers(1, 6), st.floats(0, 1))
def test_points_lie_in_their_region_and_are_nested(seed, point_count, foreground_fraction):
    mask = ts.Stream.of("mask", seed).each(3).each(5).each(7).uniform() < foreground_fraction
    stream = ts.Stream.of("", seed).each(3)
    points = sample_annotations(mask, point_count, stream)
    more_points = sample_annotations(mask, point_count + 2, stream)
    regions = sample_annotations(mask, None, stream)
    assert torch.equal(regions, torch.stack([mask, ~mask], 1))
    assert (points <= more_points).all()
    assert (more_points <= regions).all()
    assert torch.equal(points.any((2, 3)), regions.any((2, 3)))
    assert points.sum((2, 3)).max() <= point_count


def test_likelihood_ignores_unannotated_pixels():
    y = torch.zeros(1, 1, 2, 2, 2, dtype=torch.bool)
    y[0, 0, 0, 0, 0] = y[0, 0, 1, 1, 1] = True
    logits = torch.tensor([[[1.0, 9.0, -9.0, 2.0]]])
    expected = float(logits.sigmoid()[0, 0, 0] * (-logits).sigmoid()[0, 0, 3])
    assert ts.Outline(2, 2).log_prob(logits, y).exp() == pytest.approx(expected)


def test_scene_mask_equals_one_colour_segment(omniglot_directory):
    _, query, key = ts.family("segmentation", characters=3).episodes("test", range(12))
    segment_ids = segment_by_colour(query.x[:, 0])
    assert segment_ids.amax(1).median() == 3
    for scene_ids, mask in zip(segment_ids, key.y[:, 0, 0].flatten(1), strict=True):
        assert torch.equal(scene_ids == scene_ids[mask][0], mask)


def test_guided_segments_unseen_characters_above_chance():
    run = ts.train(ts.family("segmentation", side=64, objects="glyphs"), "guided", steps=40, options=TRAIN_OPTIONS)
    row = ts.evaluate(run, episodes=40)[0]
    assert row.metric == "iou"
    assert row.mean - row.ci95 > 0.25


def test_foreground_iou_is_the_object_area_fraction(write_masked_images):
    row = ts.evaluate("foreground", ts.family("segmentation", data=write_masked_images(), side=40), episodes=20)[0]
    assert row.mean == pytest.approx(14 * 18 / (30 * 40), abs=0.02)


def test_masks_with_values_1_and_255_are_equivalent(write_masked_images):
    unit_family = ts.family("segmentation", data=write_masked_images("1", mask_value=1), side=16)
    byte_family = ts.family("segmentation", data=write_masked_images("255", mask_value=255), side=16)
    unit_masks = unit_family.pool("test").tags["values"]
    assert torch.equal(unit_masks, byte_family.pool("test").tags["values"])
    assert unit_masks.any()
    assert ts.check_family(unit_family)


@pytest.fixture
def run_directory(write_masked_images, tmp_path):
    family = ts.family("segmentation", data=write_masked_images(), side=32)
    ts.train(family, "guided", tmp_path / "run", steps=40, options=TRAIN_OPTIONS)
    return tmp_path / "run"


def test_predict_gives_full_size_masks_from_masks_or_points(run_directory, write_masked_images, cli, tmp_path):
    support = (write_masked_images("new", ["kind a"], image_count=4) / "kind a").rename(tmp_path / "support")
    expected = np.asarray(Image.open(support / "3.png")) > 0
    (support / "3.jpg").rename(tmp_path / "query.jpg")
    (support / "3.png").unlink()
    status, output, _ = cli("predict run --support support --query query.jpg --json --out predicted")
    assert status == 0
    predicted = np.asarray(Image.open(tmp_path / "predicted/query.png")) > 0
    assert (predicted & expected).sum() / (predicted | expected).sum() > 0.5
    (answer,) = json.loads(output)
    run_lengths = answer["prediction"]["counts"]
    assert np.array_equal(np.repeat(np.arange(len(run_lengths)) % 2, run_lengths).reshape(40, 30).T, predicted)

    centre_y, centre_x = np.argwhere(np.asarray(Image.open(support / "0.png"))).mean(0).astype(int)
    for path in [*support.glob("*.png"), *support.glob("[12].jpg")]:
        path.unlink()
    (support / "points.csv").write_text(f"Image;X;Y;Object\n0.jpg;{centre_x};{centre_y};yes\n0.jpg;39;29;no\n")
    ts.adapt(run_directory, support).save(tmp_path / "predictor")
    (answer,) = ts.load_predictor(tmp_path / "predictor").predict(tmp_path / "query.jpg")
    predicted = np.asarray(answer.image) > 0
    assert predicted[expected].mean() > 2 * predicted[~expected].mean()

    (support / "points.csv").write_text("image,x,y,object\n0.jpg,3,3,1\n0.jpg,12,30,0\n")
    status, _, errors = cli("predict run --support support --query query.jpg")
    assert status == 2
    assert "line 3: the point (12, 30) is outside 0.jpg, which is 40 x 30" in errors


@pytest.mark.parametrize(("mask", "message"), [
    (Image.new("L", (30, 40), 255), r"1\.png is 30 x 40, but .*1\.jpg is 40 x 30"),
    (Image.new("L", (40, 30)), r"1\.png is all black"),
    (Image.fromarray(np.uint8(np.arange(1200).reshape(30, 40) % 3)), r"1\.png labels several objects"),
    (Image.fromarray(np.uint8([0, 1, 255]).repeat(400).reshape(30, 40)), r"1\.png labels several objects"),
    (Image.fromarray(np.uint8([[0, 0, 0], [128, 0, 0], [0, 128, 0]]).repeat(400, 0).reshape(30, 40, 3)), "several"),
    (Image.fromarray(np.uint8([[255] * 3, [255, 0, 0]]).repeat(600, 0).reshape(30, 40, 3)), r"1\.png has no black"),
    (None, r"1\.jpg has no mask"),
])  # fmt: skip
def test_error_names_the_invalid_mask(write_masked_images, mask, message):
    directory = write_masked_images(class_names=["kind a"])
    if mask is None:
        (directory / "kind a/1.png").unlink()
    else:
        mask.save(directory / "kind a/1.png")
    with pytest.raises(ts.UsageError, match=message):
        ts.adapt("foreground", directory, family="segmentation")


def test_single_support_task_answers_every_query_directory(write_masked_images):
    predictor = ts.adapt("foreground", write_masked_images("support", ["kind a"]), family="segmentation")
    assert len(predictor.predict(write_masked_images("queries", ["kind a", "kind b", "kind c"]))) == 9


def test_query_directory_must_match_one_of_several_support_tasks(write_masked_images):
    predictor = ts.adapt("foreground", write_masked_images("a", ["kind a"]), family="segmentation")
    with pytest.raises(ts.UsageError, match="task 'kind c', which has no examples"):
        predictor.add(write_masked_images("b", ["kind b"])).predict(write_masked_images("c", ["kind c"]))


def test_directories_with_the_same_name_are_refused(write_masked_images, tmp_path):
    write_masked_images("support/one", ["kind a"])
    write_masked_images("support/two", ["kind a"])
    with pytest.raises(ts.UsageError, match="one/kind a and two/kind a would both be the task"):
        ts.adapt("foreground", tmp_path / "support", family="segmentation")


def test_geometric_wrapper_is_refused():
    with pytest.raises(ts.UsageError, match="needs images with no masks"):
        ts.family("segmentation", shear=0.5)


def test_evaluation_on_training_classes_is_refused(run_directory):
    with pytest.raises(ts.UsageError, match="were in this run's train split"):
        ts.evaluate(run_directory, options={"family.fold": 2})


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "resnet10t"])
def test_pretrained_feature_map_preserves_spatial_position(name):
    network = pytest.importorskip("timm").create_model(name, num_classes=0).eval()
    x = torch.zeros(2, 3, 224, 224)
    x[1, :, :32, -32:] = 1  # the top right corner
    with torch.no_grad():
        original, modified = hubs.compute_feature_maps(lambda x, uncropped: x, network, x)
    side = original.shape[-1]
    row, column = divmod(int((modified - original).norm(dim=0).argmax()), side)
    assert row < side / 3
    assert column > side * 2 / 3


def write_scan(directory, name, intensity, column):
    """Write a 12-bit image of a bar with its mask."""
    mask = np.zeros((16, 16), np.uint8)
    mask[:, column : column + 4] = 1
    directory.mkdir(parents=True, exist_ok=True)
    Image.fromarray(intensity * mask.astype(np.uint16)).save(directory / f"{name}.tif")
    Image.fromarray(mask).save(directory / f"{name}.png")


def test_deep_images_share_the_range_of_the_training_classes(tmp_path):
    for name, intensity in {"a": 4095, "b": 8190, "c": 819}.items():
        write_scan(tmp_path / name, "0", intensity, 2)
    family = ts.family("segmentation", data=tmp_path, side=16, val="b", test="c")
    assert family.value_range == (0, 4095)
    assert family.pool("test").take(torch.tensor(0)).max() == pytest.approx(0.2)


def test_predictor_scales_queries_by_the_range_of_its_support(tmp_path, monkeypatch):
    write_scan(tmp_path / "support", "0", 4095, 2)
    write_scan(tmp_path / "query", "0", 819, 8)
    predictor = ts.adapt("foreground", tmp_path / "support", family="segmentation", options={"family.side": 16})
    predictor.save(tmp_path / "saved.safetensors")
    loaded = ts.load_predictor(tmp_path / "saved.safetensors")
    monkeypatch.setattr(type(loaded.learner), "embed", lambda learner, x: x)
    assert loaded.embed_inputs(tmp_path / "query/0.tif").max() == pytest.approx(0.2)


def test_grey_mask_with_one_unevenly_rounded_pixel_is_one_object(tmp_path):
    pixels = np.zeros((16, 16, 3), np.uint8)
    pixels[4:12, 4:12] = 1
    pixels[4, 4] = 0, 1, 1
    Image.fromarray(pixels).save(tmp_path / "0.png")
    (file,) = ts.reading.collect_files(tmp_path)
    (mask,) = masks.read_masks([masks.ImageMaskPair("task", file, file)], [(16, 16)], 16)
    assert mask.tolist() == pixels.any(2).tolist()


def test_mask_with_several_pages_is_refused(tmp_path):
    write_scan(tmp_path, "0", 4095, 2)
    (tmp_path / "0.png").unlink()
    Image.new("L", (16, 16)).save(tmp_path / "0_mask.tif", append_images=[Image.new("L", (16, 16), 1)])
    with pytest.raises(ts.UsageError, match=r"0_mask\.tif has 2 bands or pages"):
        ts.family("segmentation").read(tmp_path, answered=True)
