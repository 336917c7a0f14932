import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from torch.utils.data import DataLoader

import tasksuite as ts

VECTORS = np.array([[1.0, 0, 0], [1, 5, 0], [1, 0, 5]])
LABELS = ["a", "b", "c"]
FRAME = pd.DataFrame(VECTORS, columns=["x", "y", "z"])


def predict_labels(support, queries):
    return [answer.prediction for answer in ts.predict("nearest", support, queries)]


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize(
    "convert",
    [lambda rows: list(map(tuple, rows)), sparse.csr_array, np.matrix, lambda rows: torch.tensor(rows).to_sparse()],
)
def test_container_keeps_every_entry_of_a_row(convert):
    assert predict_labels((convert(VECTORS), LABELS), VECTORS) == LABELS
    assert predict_labels((VECTORS, LABELS), convert(VECTORS)) == LABELS


def test_pairs_of_numbers_are_labelled_examples():
    assert predict_labels([(0.5, 1), (9.5, 2)], [9.0, 1.0]) == ["2", "1"]


def test_longer_rows_of_numbers_have_no_labels():
    with pytest.raises(ts.UsageError, match="Say what to predict"):
        ts.adapt("nearest", [(0.5, 1, 0), (9.5, 2, 1)])


def test_sparse_matrix_beyond_the_memory_limit_is_refused():
    with pytest.raises(ts.UsageError, match="GiB as a dense array"):
        ts.adapt("nearest", (sparse.coo_array((3, 10**14)), LABELS))


def test_each_class_can_be_a_data_frame():
    assert predict_labels({label: FRAME[row : row + 1] for row, label in enumerate(LABELS)}, FRAME) == LABELS


def test_data_frame_can_have_two_levels_of_columns():
    frame = pd.concat({"mean": FRAME}, axis=1)
    assert predict_labels((frame, LABELS), frame) == LABELS


def test_series_with_a_permuted_index_is_refused():
    with pytest.raises(ts.UsageError, match="index in another order"):
        ts.adapt("nearest", (FRAME[::-1], pd.Series(LABELS)))


def test_labels_that_differ_in_case_are_distinct():
    assert predict_labels((VECTORS, ["AA", "Aa", "aa"]), VECTORS) == ["AA", "Aa", "aa"]


@pytest.mark.parametrize("role", ["ignore", "text", "label", "target"])
def test_column_role_is_refused_for_a_family_of_arrays(role):
    with pytest.raises(ts.UsageError, match=f"family.{role}=x has no effect"):
        ts.evaluate("nearest", ts.family((VECTORS, LABELS), **{role: "x"}))


@pytest.mark.parametrize("role", ["ignore", "text", "label", "target", "task", "time", "file", "categorical", "tab"])
def test_column_role_is_refused_for_a_support_without_columns(role, write_classes):
    for support in ((VECTORS, LABELS), write_classes(names=["cat", "dog"], images=1)):
        with pytest.raises(ts.UsageError, match=f"family.{role}.* Leave it out"):
            ts.adapt("nearest", support, options={f"family.{role}": "x"})


def test_role_must_name_a_key_of_dict_items():
    items = [{"x": vector, "label": label} for vector, label in zip(VECTORS, LABELS, strict=True)]
    with pytest.raises(ts.UsageError, match="names 'species', but an item has the keys x, label"):
        ts.adapt("nearest", items, options={"family.label": "species"})


@pytest.mark.parametrize("items", [[("q", "a"), ("q", "b")], [(VECTORS[0], VECTORS[1]), (VECTORS[0], VECTORS[2])]])
def test_tuples_of_two_inputs_are_refused(items):
    with pytest.raises(ts.UsageError, match="tuple of several inputs"):
        ts.adapt("nearest", (items, ["a", "b"]))


def test_labelled_pairs_serve_as_queries():
    pairs = list(zip(VECTORS, LABELS, strict=True))
    assert predict_labels(pairs, pairs) == LABELS


def test_loader_supplies_only_the_indices_of_its_sampler():
    loader = DataLoader(list(zip(VECTORS, LABELS, strict=True)), sampler=[0, 2])
    predictor = ts.adapt("nearest", loader)
    assert (predictor.classes, predictor.notes) == (["a", "c"], [])


def test_loader_warns_of_an_unused_collate_function():
    loader = DataLoader(list(zip(VECTORS, LABELS, strict=True)), collate_fn=list)
    assert "collate_fn is not applied" in ts.adapt("nearest", loader).notes[0]


def test_paths_can_be_strings_and_path_objects(write_classes):
    first, second = sorted(write_classes(names=["cat", "dog"], images=1).glob("*/*"))
    assert predict_labels(([first, second], ["cat", "dog"]), [str(first), second]) == ["cat", "dog"]
    with pytest.raises(ts.UsageError, match=r"(?s)Item 1 is .* but the others are paths"):
        ts.adapt("nearest", ([first, VECTORS], ["cat", "dog"]))


def test_data_set_item_is_loaded_once_for_its_label_and_its_input():
    class CountingDataset(torch.utils.data.Dataset):
        load_count = 0

        def __len__(self):
            return 200

        def __getitem__(self, index):
            self.load_count += 1
            return torch.full((3,), float(index)), index % 2

    dataset = CountingDataset()
    assert predict_labels(dataset, [[7.0] * 3]) == ["1"]
    assert dataset.load_count < 210
