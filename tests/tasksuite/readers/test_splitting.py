"""Assignment of names to splits."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from tasksuite.readers.splitting import SPLITS, assign_split, complete_splits, split_by_fold

NAMES = st.text(min_size=1, max_size=4)


def test_hash_splits_names_60_20_20():
    counts = Counter(assign_split(str(number)) for number in range(5000))
    assert [round(counts[split] / 500) for split in SPLITS] == [6, 2, 2]


def test_hash_is_pinned():
    assert [assign_split(name) for name in ("cat", "DOG", "owl", "yak")] == ["test", "train", "test", "train"]


@given(st.sets(NAMES, max_size=60))
def test_balancing_moves_only_enough_names_to_fill_each_split(names):
    splits = complete_splits(sorted(names), {}, should_balance=True)
    assert splits.keys() == names
    min_size = min(5, len(names) // 3)
    sizes = Counter(splits.values())
    assert all(sizes[split] >= min_size for split in SPLITS)
    unbalanced_sizes = Counter(map(assign_split, names))
    reassigned_count = sum(split != assign_split(name) for name, split in splits.items())
    assert reassigned_count == sum(max(0, min_size - unbalanced_sizes[split]) for split in SPLITS)


@given(st.sets(NAMES, min_size=5, max_size=40), st.integers(3, 5))
def test_folds_test_and_validate_each_name_once(names, fold_count):
    splits_by_fold = [split_by_fold(names, fold, fold_count) for fold in range(fold_count)]
    for name in names:
        counts = Counter(splits[name] for splits in splits_by_fold)
        assert counts["test"] == counts["val"] == 1
