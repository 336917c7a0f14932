"""The published splits of the photograph data sets, and their augmentation."""

import pytest
import torch
from torch.nn import functional

import tasksuite as ts
from tasksuite.families import photo_family
from tasksuite.families.image_sets import load_published_splits

CLASS_COUNTS = {
    "cifar-fs": [64, 16, 20],
    "fc100": [60, 20, 20],
    "mini-imagenet": [64, 16, 20],
    "tiered-imagenet": [351, 97, 160],
    "aircraft": [70, 15, 15],
    "textures": [33, 7, 7],
    "flowers": [71, 15, 16],
}
IMAGES = ts.Stream.of("photos", 0).each(8).each(6).each(3).each(16).each(16).uniform().float()


@pytest.mark.parametrize("name", CLASS_COUNTS)
def test_splits_have_the_published_counts_and_share_no_class(name):
    splits = [load_published_splits(name)[split] for split in ts.family(name).splits]
    assert list(map(len, splits)) == CLASS_COUNTS[name]
    assert len(set().union(*splits)) == sum(CLASS_COUNTS[name])


def test_families_of_one_dataset_share_its_id_and_class_names():
    assert ts.family("cifar-fs").dataset_id == ts.family("fc100").dataset_id
    assert ts.family("mini-imagenet").dataset_id == ts.family("tiered-imagenet").dataset_id
    assert len({ts.family(name).dataset_id for name in [*CLASS_COUNTS, "mnist"]}) == 6
    assert set().union(*load_published_splits("cifar-fs").values()) == set().union(
        *load_published_splits("fc100").values()
    )
    assert set(load_published_splits("mini-imagenet")["train"]) & set(load_published_splits("tiered-imagenet")["test"])


@pytest.mark.parametrize("name", [*CLASS_COUNTS, "mnist"])
def test_spec_needs_no_data(data_root, tmp_path, name):
    assert len(ts.family(name).spec.inputs.shape) == 3
    assert not (tmp_path / "cache").exists()


def test_augmentation_depends_only_on_its_stream():
    original = IMAGES.clone()
    first, repeated, other = (photo_family.augment_photos(IMAGES, ts.Stream.of("vary", seed)) for seed in (0, 0, 1))
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)
    assert torch.equal(IMAGES, original)
    assert first.shape == IMAGES.shape
    assert first.min() >= 0
    assert first.max() <= 1


def test_augmented_image_is_a_crop_or_a_flipped_crop(monkeypatch):
    monkeypatch.setattr(photo_family, "MAX_COLOUR_JITTER", 0.0)
    augmented = photo_family.augment_photos(IMAGES, ts.Stream.of("vary", 0)).flatten(0, 1)
    padded = functional.pad(IMAGES.flatten(0, 1), (2,) * 4, mode="reflect")
    crops = [padded[..., top : top + 16, left : left + 16] for top in range(5) for left in range(5)]
    errors = (torch.stack([*crops, *(crop.flip(-1) for crop in crops)]) - augmented).abs().amax((2, 3, 4))
    assert errors.amin(0).max() < 1e-6
    assert len(errors.argmin(0).unique()) > 20
    assert 10 < (errors.argmin(0) >= 25).sum() < 38
