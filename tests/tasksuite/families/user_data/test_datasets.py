import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder

import tasksuite as ts
from tasksuite.families.user_data import datasets
from tasksuite.families.user_data.datasets import DatasetInputs


class Relabelled(Dataset):
    """Returns `corrections[index]` in place of `targets[index]`."""

    def __init__(self, corrections, size=200):
        self.targets = [index % 4 for index in range(size)]
        self.corrections = corrections

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        return torch.tensor([float(index)]), self.corrections.get(index, self.targets[index])


def read_labels(dataset):
    return DatasetInputs(dataset, 0, 1).read_labels()


def test_one_returned_label_wins_over_targets():
    dataset = Relabelled({77: 9})
    assert read_labels(dataset) == [dataset[index][1] for index in range(200)]
    assert read_labels(Subset(ConcatDataset([Relabelled({}), dataset]), [1, 277])) == [1, 9]


def test_large_data_set_with_remapped_classes_is_scanned(monkeypatch):
    monkeypatch.setattr(datasets, "MAX_SCANNED_ITEMS", 10)
    assert set(read_labels(Relabelled(dict.fromkeys(range(1, 200, 4), 0)))) == {0, 2, 3}


def test_large_data_set_verifies_each_label_when_its_item_is_drawn(monkeypatch):
    monkeypatch.setattr(datasets, "MAX_SCANNED_ITEMS", 10)
    inputs = DatasetInputs(Relabelled({77: 9}), 0, 1)
    inputs.read_labels()
    with pytest.raises(ts.UsageError, match=r"Item 77 .* returns the label 9, but .* has 1"):
        inputs[77]


def test_image_folder_labels_come_from_its_samples_without_decoding(write_classes):
    dataset = ImageFolder(write_classes(names=["cat", "dog"], images=2), loader=pytest.fail)
    dataset.samples[1] = (dataset.samples[1][0], 1)
    assert read_labels(dataset) == ["cat", "dog", "dog", "dog"]


def test_target_transform_gives_indices_and_not_the_old_names(write_classes):
    dataset = ImageFolder(write_classes(names=["cat", "dog"], images=1), target_transform=lambda label: 1 - label)
    assert read_labels(dataset) == [1, 0]


def test_negative_label_is_not_a_class_index():
    dataset = TensorDataset(torch.zeros(2, 1), torch.tensor([-1, 1]))
    dataset.classes = ["cat", "dog"]
    assert read_labels(dataset) == [-1, 1]


def test_overridden_tensor_data_set_gives_its_own_labels():
    class Shifted(TensorDataset):
        def __getitem__(self, index):
            features, label = super().__getitem__(index)
            return features, label + 10

    assert ts.adapt("nearest", Shifted(torch.eye(2), torch.arange(2))).classes == ["10", "11"]
