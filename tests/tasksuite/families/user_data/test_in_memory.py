import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import tasksuite as ts

INPUTS = np.arange(4.0)[:, None]


@pytest.mark.parametrize("names", [["NA", "-", "null", "cat"], ["?", "N/A", "nan", "."]])
@pytest.mark.parametrize("container", [list, np.array, pd.Series])
def test_labels_in_python_are_never_missing_values(names, container):
    answers = ts.predict("nearest", (INPUTS, container(names)), INPUTS)
    assert [answer.prediction for answer in answers] == names


def test_dict_keys_that_differ_in_case_are_distinct_classes():
    support = {name: [row] for name, row in zip(["AA", "Aa", "aa", "NA"], INPUTS, strict=True)}
    assert [answer.prediction for answer in ts.predict("nearest", support, INPUTS)] == list(support)


@pytest.mark.parametrize("missing_label", [None, np.nan])
def test_none_and_nan_are_missing_labels(missing_label):
    with pytest.raises(ts.UsageError, match="needs its label, but 1 lack it"):
        ts.adapt("nearest", (INPUTS, ["a", "b", missing_label, "a"]))


@pytest.mark.parametrize(
    "labels",
    [
        [["a"], ["a", "b"], ["b"], []],
        ["a", ["a", "b"], "b", "a"],
        [{1}, {1, 2}, {2}, {1}],
        np.eye(4, dtype=int),
        pd.Series([[1], [1, 2], [2], [1]]),
    ],
)
def test_several_labels_on_one_example_are_refused(labels):
    with pytest.raises(ts.UsageError, match="exactly one label"):
        ts.adapt("nearest", (INPUTS, labels))


def test_ragged_targets_are_refused():
    with pytest.raises(ts.UsageError, match="same number of values in its target"):
        ts.adapt("mean", INPUTS, options={"family.target": [[1.0], [1.0, 2.0], [3.0], [4.0]]})


def test_data_loader_with_a_subset_sampler_gives_only_that_subset():
    loader = DataLoader(TensorDataset(torch.tensor(INPUTS), torch.arange(4)), sampler=SubsetRandomSampler([1, 3]))
    assert ts.adapt("nearest", loader).classes == ["1", "3"]


@pytest.mark.parametrize("role", ["tab", "class_depth", "categorical", "time"])
def test_role_that_arrays_cannot_have_is_refused(role):
    with pytest.raises(ts.UsageError, match=f"family.{role}=.* applies only to"):
        ts.family(INPUTS, label=[0, 0, 1, 1], **{role: "2"}).pool("all")
