from itertools import combinations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tasksuite as ts
from tasksuite.environments import karel
from tasksuite.environments.karel import opcodes
from tasksuite.environments.karel.records import serialize_grid
from tasksuite.grids import OUTSIDE, WALL

STATEMENT_RANGES = {"easy": (2, 6), "medium": (5, 10), "hard": (6, 20)}
DEPTH_RANGES = {"easy": (0, 1), "medium": (1, 2), "hard": (2, 4)}
SAMPLE_SIZE = 4000


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.sampled_from(list(STATEMENT_RANGES)),
    st.sampled_from(["train", "val", "test", "unusual"]),
    st.integers(0, 2**62),
)
def test_episode_shows_program_of_tier_with_full_branch_coverage(oracle, tier, split, index):
    (support, query, key), programs = ts.family("karel", tier=tier, shots=7, queries=2).solved(split, [index])
    text = karel.text(programs[0])
    tree = oracle.parse_tree(text)
    x = torch.cat([support.x, query.x], 1)[0].numpy()
    y = torch.cat([support.y, key.y], 1)[0].numpy()
    covered_branches = set()
    for item, (input_grid, output_grid) in enumerate(zip(x, y, strict=True)):
        input_world = oracle.World(serialize_grid(input_grid))
        expected_world = oracle.run_program(tree, input_world, covered_branches if item < 5 else None)
        assert oracle.World(serialize_grid(output_grid)).get_state() == expected_world.get_state()
    assert len(covered_branches) == 2 * (text.count("IF") + text.count("WHILE"))
    assert y.max() <= 10
    min_statements, max_statements = STATEMENT_RANGES[tier]
    assert min_statements <= opcodes.count_statements(programs.numpy()) <= max_statements
    min_depth, max_depth = DEPTH_RANGES[tier]
    assert min_depth <= opcodes.compute_depths(programs.numpy()) <= max_depth


def test_easy_tier_has_documented_program_frequencies():
    strata = ts.family("karel").strata("train", range(SAMPLE_SIZE))
    frequencies = {name: mask.float().mean() for name, mask in strata.items()}
    assert abs(frequencies["none"] - 0.25) < 0.025
    assert all(abs(frequencies[construct] - 0.1875) < 0.025 for construct in opcodes.CONSTRUCTS)
    assert all(0.14 < frequencies[f"length {length}"] < 0.25 for length in range(2, 7))


@pytest.fixture(scope="module")
def easy_cells():
    """Plane 0 of the query grids of the easy tier, with shape `task row column`."""
    return ts.family("karel").episodes("train", range(SAMPLE_SIZE)).query.x[:, 0, 0]


def test_easy_grid_sides_are_uniform(easy_cells):
    for first_line in (easy_cells[:, 0], easy_cells[:, :, 0]):
        sides = (first_line != OUTSIDE).sum(1)
        assert sides.min() == 4
        assert ((sides.bincount()[4:] / SAMPLE_SIZE - 0.2).abs() < 0.03).all()


def test_easy_marker_and_wall_densities_are_uniform(easy_cells):
    marker_densities = (easy_cells > 0).sum((1, 2)) / (easy_cells >= 0).sum((1, 2))
    wall_densities = (easy_cells == WALL).sum((1, 2)) / (easy_cells != OUTSIDE).sum((1, 2))
    assert ((marker_densities.histc(4, 0, 1) / SAMPLE_SIZE - 0.25).abs() < 0.05).all()
    assert abs(wall_densities.mean() - 0.15) < 0.015


@pytest.fixture(scope="module")
def independent_grids():
    """Grids that had no part in the assignment of programs to splits."""
    return ts.family("karel", sides=(9, 12), draw=7).episodes("train", range(400)).query.x[:, 0]


@pytest.fixture(scope="module")
def outputs_by_split(independent_grids):
    """For each split, the outputs and success masks of the programs that succeed on over 20 independent grids."""
    outputs_by_split = {}
    for split in ("train", "val", "test", "longer", "deeper"):
        _, programs = ts.family("karel").solved(split, range(250))
        outputs = karel.run(programs, independent_grids)
        is_successful = karel.LANGUAGE.is_successful(outputs)
        is_selected = is_successful.sum(1) > 20
        outputs_by_split[split] = outputs[is_selected], is_successful[is_selected]
    return outputs_by_split


@pytest.mark.slow
def test_every_program_changes_some_grid(outputs_by_split, independent_grids):
    for outputs, is_successful in outputs_by_split.values():
        is_changed = (outputs != independent_grids).flatten(2).any(2)
        assert (is_changed & is_successful).any(1).all()


@pytest.mark.slow
def test_train_and_val_share_no_behavior_with_other_splits(outputs_by_split):
    behaviors = {}
    for split, (outputs, is_successful) in outputs_by_split.items():
        masked_outputs = outputs * is_successful[..., None, None, None]
        behaviors[split] = {program_outputs.numpy().tobytes() for program_outputs in masked_outputs}
    for split, other_split in combinations(behaviors, 2):
        if split in ("train", "val"):
            assert not behaviors[split] & behaviors[other_split]
    assert min(map(len, behaviors.values())) > 50


def test_longer_split_exceeds_tier_statement_count():
    _, programs = ts.family("karel").solved("longer", range(100))
    assert set(opcodes.count_statements(programs.numpy())) == {7, 8, 9, 10}


def test_deeper_split_exceeds_tier_depth():
    _, programs = ts.family("karel").solved("deeper", range(100))
    assert set(opcodes.compute_depths(programs.numpy())) == {2}


def test_unusual_split_has_corridors_and_dense_walls():
    cells = ts.family("karel").episodes("unusual", range(300)).query.x[:, 0, 0]
    is_inside = cells != OUTSIDE
    is_corridor = ~is_inside[:, 1, 0] | ~is_inside[:, 0, 1]
    wall_densities = (cells == WALL).sum((1, 2)) / is_inside.sum((1, 2))
    assert is_corridor.float().mean() > 0.15
    assert (wall_densities > 0.45).float().mean() > 0.15


def test_shots_change_neither_program_nor_query():
    episode, programs = ts.family("karel", shots=1).solved("test", range(20))
    large_episode, large_programs = ts.family("karel", shots=80).solved("test", range(20))
    assert large_episode.support.x.shape[1] == 80
    assert torch.equal(large_programs, programs)
    assert torch.equal(large_episode.query.x, episode.query.x)


def test_draw_resamples_grids_but_not_program():
    episode, programs = ts.family("karel", shots=1).solved("test", range(20))
    resampled_episode, resampled_programs = ts.family("karel", shots=1, draw=1).solved("test", range(20))
    assert torch.equal(resampled_programs, programs)
    assert not torch.equal(resampled_episode.query.x, episode.query.x)


@pytest.mark.parametrize(
    ("options", "split", "message"),
    [
        ({"programs": "a.txt", "tier": "hard"}, "all", "replaces the tier"),
        ({}, "all", "requires family.programs"),
        ({"programs": "missing.txt"}, "test", "Cannot read"),
    ],
)
def test_inconsistent_options_are_rejected(options, split, message):
    with pytest.raises(ts.UsageError, match=message):
        ts.evaluate("copy", ts.family("karel", **options), split=split)


@pytest.mark.parametrize("sides", ["8,4", "4,6,8"])
def test_sides_must_be_an_increasing_range(sides):
    with pytest.raises(ts.UsageError, match="minimum side and then the maximum"):
        ts.family("karel", sides=sides)
