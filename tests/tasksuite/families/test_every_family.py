"""Properties of every registered family. A family whose data or extra is absent is skipped, and never downloaded."""

import json
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context

import pytest
import torch
from torch.utils.data import DataLoader

import tasksuite as ts
from tasksuite import data
from tasksuite.core.registry import TARGETS
from tasksuite.core.torch_compat import tree_leaves
from tasksuite.families.meta_dataset import SOURCES
from tasksuite.runs.fingerprints import collect_rounds, compute_fingerprint

pytestmark = pytest.mark.slow

# If one of these changes, the family's version must go up, with a line in the changelog.
PINNED = {
    "omniglot": (1, "9c052ae8a36d"),
    "omniglot-hard": (1, "ff744af3d520"),
    "omniglot-semi": (1, "ccde61e2b541"),
    "omniglot-generation": (1, "977ae4920daa"),
    "density-2d": (1, "9ebfb91ba377"),
    "omniglot-active": (1, "fbf2f10385d6"),
    "segmentation": (1, "5d6a8da4eeda"),
    "glyphs": (1, "c3535b95d1cd"),
    "sinusoid": (1, "5548e38c1cf8"),
    "line": (1, "b6117167dfe6"),
    "sine-line": (1, "326f2d64a55b"),
    "gp": (1, "9cfbe082a871"),
    "polynomial": (1, "0844abbffb81"),
    "pose": (1, "45d717650724"),
    "karel": (1, "6546f06836fa"),
    "bandit": (2, "c7b6e70cdfe4"),
    "tabular-mdp": (1, "8b06dacc53f5"),
    "navigation": (1, "f7da69d42b6f"),
    "dark-room": (1, "0208c81a4f6f"),
    "control": (1, "4511dd315292"),
    "cheetah": (1, "09b424938139"),
    "metaworld": (2, "2239542b354a"),
}
REQUIRED_MODULES = {"cheetah": "mujoco", "metaworld": "metaworld"}
UNINSTALLED_NAMES = {name for name, module in REQUIRED_MODULES.items() if not find_spec(module)}
# Their episodes depend on the local copy of the data, so their own tests check their readers on small files.
LOCAL_DATA_NAMES = {
    *("mnist", "cifar-fs", "fc100", "mini-imagenet", "mini-imagenet-semi", "tiered-imagenet"),
    *("cold-start", "code-feedback", *SOURCES),
}
OMNIGLOT_PREFIXES = "omniglot", "pose", "segmentation"
# At their default sizes, these would take minutes.
SMALL_OPTIONS = {name: {"horizon": 8, "shots": 2} for name in ("navigation", "control", "cheetah", "metaworld")}
SMALL_OPTIONS["omniglot-hard"] = {"side": 28, "ways": 4}
NAMES = [name for name in TARGETS["family"] if name != "melody"]  # Its corpus takes a minute to parse.


def create_small_family(name, **options):
    return ts.family(name, **SMALL_OPTIONS.get(name, {}) | options)


@pytest.fixture(params=NAMES)
def name(request, monkeypatch):
    name = request.param

    def skip_missing_data(*args, **kwargs):
        pytest.skip(f"The data of {name} is not in $TASKSUITE_DATA, and tests never download.")

    monkeypatch.setattr("pooch.retrieve", skip_missing_data)
    if name in UNINSTALLED_NAMES:
        pytest.skip(f"The extra that {name} needs is not installed.")
    if name.startswith(OMNIGLOT_PREFIXES):
        request.getfixturevalue("omniglot_directory")
    if name in SOURCES:  # torchvision, and not pooch, would download these.
        directory_name = SOURCES[name].directory_name
        if not any(map(data.find_dataset_directory, (directory_name, f"{name}/{directory_name}"))):
            skip_missing_data()
    if name in LOCAL_DATA_NAMES:
        try:
            ts.family(name).validate_split("test")
        except ts.UsageError as error:
            if "never downloaded" not in str(error):
                raise
            skip_missing_data()
    return name


def flatten_rounds(rounds):
    """Return all tensors of `rounds` as one matrix with a row for each task."""
    return torch.cat([leaf.flatten(1).double() for leaf in tree_leaves(rounds)], 1)


def test_family_passes_the_checks(name):
    options = {"active": 2, "queries": 1} if name == "omniglot-active" else {}
    assert ts.check_family(create_small_family(name, **options))


@pytest.mark.parametrize("name", [name for name in NAMES if name not in LOCAL_DATA_NAMES], indirect=True)
def test_tasks_are_pinned_to_the_version(name):
    family = create_small_family(name)
    assert (family.version, compute_fingerprint(family, "test")) == PINNED[name]


def test_episodes_are_independent_of_hash_seed_and_process():
    names = [name for name in PINNED if name not in UNINSTALLED_NAMES and not name.startswith(OMNIGLOT_PREFIXES)]
    # Random actions may never reach a hidden goal, so the goals are compared too.
    code = f"""
import json, tasksuite as ts
from tasksuite.runs.fingerprints import compute_fingerprint
results = [compute_fingerprint(ts.family(name, **{SMALL_OPTIONS}.get(name, {{}})), "test") for name in {names}]
for family in map(ts.family, ("navigation", "dark-room")):
    results.append(family.goals("test", family.streams("test", range(8))[0]).tolist())
"""
    namespace = {}
    exec(code, namespace)
    command = [sys.executable, "-c", f"{code}print(json.dumps(results))"]
    output = subprocess.check_output(command, env={**os.environ, "PYTHONHASHSEED": "123"})
    assert json.loads(output) == namespace["results"]


def load_episodes(family, worker_count):
    collate = partial(collect_rounds, family, family.splits[0])
    loader = DataLoader(range(200), 25, collate_fn=collate, num_workers=worker_count)
    return torch.cat([flatten_rounds(rounds) for rounds in loader])


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("worker_count", [1, 4])
def test_workers_neither_change_nor_repeat_episodes(worker_count):
    expected = load_episodes(ts.family("sinusoid"), 0)
    assert torch.equal(load_episodes(ts.family("sinusoid"), worker_count), expected)
    assert len(expected.unique(dim=0)) == 200


@pytest.fixture(scope="module")
def spawn_executor():
    with ProcessPoolExecutor(2, get_context("spawn")) as executor:
        yield executor


def test_spawned_workers_give_the_same_episodes(name, spawn_executor):
    family = create_small_family(name)
    sample_rounds = partial(collect_rounds, family, family.splits[0])
    batches = range(5), range(20, 25)
    actual = [flatten_rounds(rounds) for rounds in spawn_executor.map(sample_rounds, batches)]
    torch.testing.assert_close(actual, [flatten_rounds(sample_rounds(indices)) for indices in batches])


def record_reset_seeds(family):
    seeds = []
    create_simulator = family.simulator

    def create_recording_simulator(*args):
        envs = create_simulator(*args)
        reset = envs.reset
        envs.reset = lambda seed, options=None: seeds.extend(seed) or reset(seed=seed, options=options)
        return envs

    vars(family)["simulator"] = create_recording_simulator
    family.episodes("test", range(2)).start()
    assert seeds
    return seeds


def assert_episodes_differ(families):
    first, second = (flatten_rounds(collect_rounds(family, "test", range(8))) for family in families)
    assert first.shape == second.shape
    assert not torch.equal(first, second)


def test_draw_changes_the_data(name):
    families = [create_small_family(name, draw=draw) for draw in (0, 1)]
    if isinstance(families[0], ts.Interactive):  # A deterministic environment samples no data, so compare its seeds.
        first_seeds, second_seeds = map(record_reset_seeds, families)
        assert set(first_seeds).isdisjoint(second_seeds)
    else:
        assert_episodes_differ(families)


@pytest.mark.parametrize("name", ["bandit", "tabular-mdp"])
def test_draw_changes_the_noise_of_a_stochastic_environment(name):
    assert_episodes_differ(ts.family(name, draw=draw) for draw in (0, 1))


def test_draw_preserves_the_classes():
    def sample_classes(draw):
        family = ts.family("glyphs", draw=draw)
        support = family.sample_indexed_episodes("test", range(8)).support
        return family.pool("test").get_class_indices(support.x).gather(1, support.y.argsort(1))

    assert torch.equal(sample_classes(0), sample_classes(1))


def test_draw_preserves_the_curve():
    def fit_lines(draw):
        support = ts.family("line", draw=draw).episodes("test", range(8)).support
        return torch.linalg.lstsq(torch.cat([support.x, torch.ones_like(support.x)], -1), support.y).solution

    torch.testing.assert_close(fit_lines(0), fit_lines(1), atol=1e-4, rtol=0)


def test_show_plots_an_episode(name, tmp_path):
    figure = ts.show(create_small_family(name), tmp_path / "episode.png", split=ts.family(name).splits[0])
    assert (tmp_path / "episode.png").read_bytes().startswith(b"\x89PNG")
    assert any(axes.has_data() or axes.texts for axes in (figure.axes[0], *figure.axes[0].child_axes))
