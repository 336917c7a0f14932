import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.evaluation import sample_metrics
from tasksuite.protocol import get_base_family
from tasksuite.runs.transfer import prepare_test_family

SHORT_VALIDATION = {"train.val_episodes": 2}
SMALL_NETWORK = {"learner.filters": 4, "learner.depth": 1, "learner.width": 8}


def test_targets_are_images_of_one_class_and_disjoint_from_the_support():
    support, query, key = ts.family("glyphs", generate=True, shots=15, levels=256).episodes("test", range(200))
    classification_episode = ts.family("glyphs", ways=1, shots=15).episodes("test", range(200))
    assert not support.x.any()
    assert not query.x.any()
    assert_close(key.y / 255, classification_episode.query.x)
    assert not (support.y[:, :, None] == key.y[:, None]).flatten(3).all(-1).any()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("sinusoid", {}, "classes of images"),
        ("glyphs", {"ways": 3}, "no ways"),
        ("glyphs", {"unlabelled": 1}, "classification"),
    ],
)
def test_invalid_generation_options_are_rejected(name, options, message):
    with pytest.raises(ts.UsageError, match=message):
        ts.family(name, generate=True, **options)


def test_uniform_nll_is_the_log_of_the_levels_per_value():
    family = ts.family("glyphs", generate=True, image="3x4x5", levels=8)
    image_nll, pixel_nll = ts.evaluate("random", family, episodes=2)
    assert (image_nll.mean, pixel_nll.mean) == pytest.approx((60 * math.log(8), 3 * math.log(8)), rel=1e-4)


def test_sample_metrics_separate_new_images_from_copies_and_other_classes():
    family = ts.family("glyphs", generate=True, judge="nearest", image="1x12x12", levels=16, shots=8)
    indices = torch.arange(60)
    episode = family.episodes("test", indices)
    larger_support = family.with_size(shots=13).episodes("test", indices).support.y
    is_new = ~(larger_support[:, :, None] == episode.support.y[:, None]).flatten(3).all(-1).any(-1)
    new_images = larger_support[is_new].view_as(episode.key.y)

    def compute_mean_scores(samples):
        scores = sample_metrics.compute_sample_scores(family, "test", indices, episode, samples)
        return {name: values.mean().item() for name, values in scores.items()}

    new_scores = compute_mean_scores(new_images)
    copy_scores = compute_mean_scores(episode.support.y[:, [0] * 5])
    other_class_scores = compute_mean_scores(new_images.roll(1, 0))
    assert (new_scores["novelty"], new_scores["diversity"]) == pytest.approx((1, 1), abs=0.1)
    assert copy_scores["novelty"] == copy_scores["diversity"] == 0
    assert new_scores["recognised"] == pytest.approx(new_scores["recognised_real"], abs=0.1)
    assert new_scores["recognised"] > 0.5 > 0.1 > other_class_scores["recognised"]


# Omniglot


@pytest.fixture(scope="module")
def omniglot_run(omniglot_directory):
    return ts.train("omniglot-generation", "kde", steps=1, options=SHORT_VALIDATION)


def test_omniglot_is_split_by_alphabet(omniglot_directory):
    family = get_base_family(ts.family("omniglot-generation"))
    alphabets = [{name.partition("/")[0] for name in family.pool(split).names} for split in family.splits]
    assert list(map(len, alphabets)) == [33, 5, 12]
    assert len(set.union(*alphabets)) == 50


def test_omniglot_targets_are_binary(omniglot_directory):
    assert ts.family("omniglot-generation").episodes("test", range(4)).key.y.unique().tolist() == [0, 1]


def test_partition_that_overlaps_training_is_rejected(omniglot_run):
    with pytest.raises(ts.UsageError, match="were in this run's train split"):
        ts.evaluate(omniglot_run, options={"family.partition": "lake"})


def test_dark_on_light_drawing_is_preprocessed_like_omniglot(omniglot_run):
    greyscale_item = ts.family("omniglot").pool("val").items[0]
    drawing = ImageOps.invert(Image.fromarray(greyscale_item[0].numpy()))
    (result,) = ts.generate(omniglot_run, [drawing], count=1).values()
    assert torch.equal(result.given[0], get_base_family(omniglot_run.family).pool("val").take(torch.tensor(0)))


# A user's images


@pytest.mark.slow
def test_run_on_drawings_inverts_a_directory_of_light_backgrounds(cli, write_image):
    run = ts.train(ts.family("glyphs", generate=True, image="1x4x4"), "kde", steps=1, options=SHORT_VALIDATION)
    for index in range(40):
        write_image(Path(f"paper/c{index % 4}/{index}.png"), (200 + index,) * 3)
    test_family = prepare_test_family(run, ts.family("paper", generate=True), "all")
    assert test_family.spec == run.family.spec
    assert not test_family.episodes("all", [0]).key.y.any()


@pytest.fixture
def directory_run(write_classes, cli):
    """A run in the directory `run`, beside a support in `mine`. The fixture `cli` changes the working directory."""
    family = ts.family(write_classes(images=7), generate=True, image="3x4x4", queries=2)
    write_classes("mine", ["$a$", "b"], images=2, size=(30, 20))
    return ts.train(family, "cnp", "run", steps=2, options=SMALL_NETWORK | SHORT_VALIDATION)


@pytest.mark.slow
def test_directory_run_is_evaluated_and_judged(directory_run, monkeypatch):
    monkeypatch.setattr(sample_metrics, "JUDGE_TRAINING_STEPS", 2)
    assert directory_run.record.train["shots"] == [1, 2, 4]  # A class has too few images for 8 shots.
    scores = {row.metric: row.mean for row in ts.evaluate("run", episodes=10, all_metrics=True)}
    assert scores["recognised_real"] > 0.8 > scores["recognised"]  # The classes differ in colour.
    assert ts.evaluate("run", episodes=2, options={"family.queries": 1})[0].family_options["queries"] == 1


@pytest.mark.slow
def test_directory_run_generates_reproducible_samples(directory_run, cli):
    assert cli("generate run --support mine --out new.png --count 3")[0] == 0
    assert Image.open("new.png").width > 100
    first, repeated, reseeded = (ts.generate(directory_run, "mine", count=70, seed=seed) for seed in (0, 0, 1))
    assert list(first) == ["$a$", "b"]
    assert [images.shape for images in first["b"]] == [(2, 3, 4, 4), (70, 3, 4, 4)]
    assert torch.equal(first["b"].new, repeated["b"].new)
    assert not torch.equal(first["b"].new, reseeded["b"].new)
    in_memory_support = {"x": [Image.new("L", (5, 5))], "y": [Image.new("L", (5, 5))]}
    assert list(ts.generate(directory_run, in_memory_support)) == ["x", "y"]


@pytest.mark.slow
def test_invalid_commands_on_a_generation_run_are_rejected(directory_run, cli):
    message_by_command = {
        f"generate run --support mine --out {next(Path('mine').resolve().glob('b/*'))}": "one of the given",
        "eval run --all-metrics --set family.judge=nope": "family.judge must",
        "generate run --support mine --out new.txt": "must end in",
        "generate run --support nowhere --out new.png": "no file or directory",
        "generate nearest --support mine --out new.png": "not a run that generates",
        "predict run --support mine --query mine": "tasksuite generate",
        "eval run --ways 5": "takes no ways",
    }
    for command, message in message_by_command.items():
        status, _, errors = cli(command)
        assert status == 2
        assert message in errors


# Points


@pytest.fixture(scope="module")
def density_run():
    return ts.train("density-2d", "kde", steps=1, options=SHORT_VALIDATION)


def test_ceiling_of_one_gaussian_is_its_entropy():
    expected = math.log(2 * math.pi * math.e) + math.log(0.1) + math.log(0.6)
    ceiling = ts.family("density-2d", blobs=1).ceiling("test", range(5000))
    assert ceiling.mean().item() == pytest.approx(expected, abs=0.04)


def test_figure_shows_the_true_and_the_predicted_density():
    figure = ts.show(ts.family("density-2d", blobs=1), learner="mean")
    assert [axes.get_title() for axes in figure.axes] == ["true density", "the learner's"]


@pytest.mark.parametrize(("text", "message"), [("1.5,2\n0,1\n", "column names"), ("a,b\n100,500\n", "Scale it")])
def test_headerless_or_unscaled_points_are_rejected(density_run, text, message, tmp_path):
    (tmp_path / "points.csv").write_text(text)
    with pytest.raises(ts.UsageError, match=message):
        ts.generate(density_run, tmp_path / "points.csv")


@pytest.mark.slow
def test_generated_points_are_near_the_support(tmp_path):
    run = ts.train("density-2d", "kde", steps=60, options=SHORT_VALIDATION)
    (result,) = ts.generate(run, np.full((20, 2), [2.0, -1.0]), tmp_path / "points.png", count=200).values()
    assert_close(result.new.median(0).values, torch.tensor([2.0, -1.0]), atol=0.1, rtol=0)


def test_best_of_several_tries_is_nearer_to_the_support(density_run):
    support = np.full((3, 2), [2.0, -1.0])
    single_offsets, best_offsets = (
        ts.generate(density_run, support, count=50, tries=tries)[""].new - torch.tensor(support[0]) for tries in (1, 16)
    )
    assert (best_offsets.norm(dim=1) <= single_offsets.norm(dim=1) + 1e-6).all()
    assert best_offsets.norm() < single_offsets.norm() / 3
