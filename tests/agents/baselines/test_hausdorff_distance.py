import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch.testing import assert_close

import tasksuite as ts


def extract_centred_ink(image):
    coordinates = np.argwhere(image[0].numpy() > image.max().item() / 2)
    return coordinates - coordinates.mean(0).round()


def compute_modified_hausdorff(first_image, second_image):
    distances = cdist(extract_centred_ink(first_image), extract_centred_ink(second_image))
    return max(distances.min(0).mean(), distances.min(1).mean())


def test_logits_are_negative_modified_hausdorff_distances():
    family = ts.family("glyphs", queries=1)
    episode = family.episodes("test", [0])
    support, query, _ = episode
    expected = [[compute_modified_hausdorff(image, example) for example in support.x[0]] for image in query.x[0]]
    logits = ts.play(ts.learner("hausdorff", family), episode).predictions[0].logits[0]
    assert_close(-logits[:, support.y[0]], torch.tensor(expected).float())
