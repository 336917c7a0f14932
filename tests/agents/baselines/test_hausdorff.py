"""The modified Hausdorff distance, against brute force and its published error rate."""

from zipfile import ZipFile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis.extra.numpy import arrays
from PIL import Image
from scipy.spatial.distance import cdist

import tasksuite as ts
from tasksuite.agents.baselines.ink_distances import compute_mean_distances

MASKS = arrays(bool, (7, 9)).filter(np.any)


@pytest.mark.slow
@given(MASKS, MASKS)
def test_mean_distance_equals_brute_force(source, target):
    source_points, target_points = (np.argwhere(mask) - np.argwhere(mask).mean(0) for mask in (source, target))
    expected = cdist(source_points, target_points).min(1).mean()
    assert compute_mean_distances(source[None], target[None]).item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("centring", ["exact", "pixel"])
def test_probabilities_do_not_depend_on_ink_shade(centring):
    drawings = ts.family("glyphs").pool("test").take(torch.arange(0, 100, 10))[:, 0].gt(0.5).numpy()

    def predict_probabilities(ink, paper):
        images = [Image.fromarray(np.where(drawing, ink, paper).astype(np.uint8)) for drawing in drawings]
        support = (images[::2], list("abcde"))
        answers = ts.predict("hausdorff", support, images[1::2], options={"learner.centring": centring})
        return [answer.probabilities for answer in answers]

    assert predict_probabilities(255, 0) == predict_probabilities(0, 255) == predict_probabilities(10, 100)


@pytest.mark.slow
def test_error_on_lakes_trials_is_the_published_one(omniglot_directory, tmp_path):
    if not (omniglot_directory / "all_runs.zip").exists():
        pytest.skip("all_runs.zip is not in $TASKSUITE_DATA/omniglot.")
    with ZipFile(omniglot_directory / "all_runs.zip") as archive:
        archive.extractall(tmp_path)
    error_count = 0
    for labels_file in tmp_path.rglob("class_labels.txt"):
        root = labels_file.parents[1]
        matches = dict(line.split() for line in labels_file.read_text().splitlines())
        support = {name: [root / name] for name in matches.values()}
        answers = ts.predict("hausdorff", support, [root / name for name in matches])
        error_count += sum(answer.prediction != name for answer, name in zip(answers, matches.values(), strict=True))
    assert error_count == 155  # 38.8% of 400
