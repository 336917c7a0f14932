"""Creates the files that `test_pinned.py` compares with. They are not written again unless a result must change.

`create_pins.py runs ARCHIVE` stores a run of every learner and backbone, and must import the release that it pins.
`create_pins.py losses FILE` records the first training losses of the same cases.
`create_pins.py added FILE` adds the losses and scores of each learner that is newer than format 1, if FILE lacks them.
"""

import json
import sys
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import tasksuite as ts

TILE_LENGTH = 251  # A prime, so that the rows of a weight matrix differ.
IMAGE_BACKBONES = ("conv4", "conv4-item", "conv4-thin", "conv4-wide", "resnet12", "strokes", "mlp", "identity")
VECTOR_BACKBONES = ("policy", "scaled", "fourier")
TEXT_BACKBONES = ("auto", "ngrams", "counts", "code")
SMALL_IMAGES = {"family.ways": 2, "family.queries": 1, "train.ways": 2, "train.shots": 1, "train.pool": 0}
FAMILY_OPTIONS = {
    "sinusoid": {},
    "glyphs": SMALL_IMAGES,
    "density-2d": {},
    "bandit": {"family.shots": 3},
    "karel": {},
    "navigation": {"family.horizon": 4, "family.shots": 2},
    "dark-room": {"family.horizon": 4, "family.shots": 2},
    "omniglot-generation": {"family.image": "1x8x8", "family.queries": 1},
    "omniglot-active": {},
    "segmentation": {},
    "sinusoid+bandit": {},
}
LEARNERS_BY_FAMILY = {
    "sinusoid": "ridge maml fomaml recurrent transformer cnp anp meta-sgd anil reptile leo meta-lstm mann snail "
    "sgdstore finetune",
    "glyphs": "protonet logistic maml transformer soft-kmeans soft-kmeans-cluster soft-kmeans-masked matching "
    "relation siamese gnn imp hallucinator proto-maml pretrain-nearest finetune leo",
    "density-2d": "cnp neural-statistician unconditional",
    "bandit": "rl2 maml transformer",
    "karel": "cnp karel-synthesis",
    "navigation": "maml rl2",
    "dark-room": "transformer",
    "omniglot-generation": "attention cnp",
    "omniglot-active": "active-protonet",
    "segmentation": "guided",
    "sinusoid+bandit": "transformer",
}


def create_text_family():
    rng = np.random.default_rng(0)
    labels = np.arange(320) % 40
    return ts.family(([f"x{label} = {rng.integers(10**6)}" for label in labels], labels))


def list_cases():
    """Return the family, learner and options of each case, by its name."""
    cases = {
        f"{family}-{learner}": (family, learner, FAMILY_OPTIONS[family])
        for family, learners in LEARNERS_BY_FAMILY.items()
        for learner in learners.split()
    }
    for family, backbones in {"glyphs": IMAGE_BACKBONES, "sinusoid": VECTOR_BACKBONES, "text": TEXT_BACKBONES}.items():
        for backbone in backbones:
            options = FAMILY_OPTIONS.get(family, {"train.pool": 0}) | {"learner.backbone": backbone}
            cases[f"{family}-ridge-{backbone}"] = (family, "ridge", options)
    cases["glyphs-zero-shot"] = ("glyphs", "zero-shot", SMALL_IMAGES | {"family.descriptions": "names"})
    for learner in ("pretrain-nearest", "finetune"):  # They train on all classes, and take no episode sizes.
        cases[f"glyphs-{learner}"] = ("glyphs", learner, {})
    return cases


def list_added_cases():
    """Return the cases of the learners that are newer than format 1, as `list_cases` does."""
    options = {"family.ways": 3, "family.queries": 4, "learner.backbone": "mlp"}
    learners = ("simpleshot", "tim", "alpha-tim", "laplacianshot", "pt-map")
    cases = {f"glyphs-{learner}": ("glyphs", learner, options) for learner in learners}
    cases["sinusoid-boil"] = ("sinusoid", "boil", {})
    cases["sinusoid-maml-plus-plus"] = ("sinusoid", "maml-plus-plus", {"train.schedule": "constant"})
    return cases


def resolve_family(name):
    return create_text_family() if name == "text" else name


def compute_losses(family, learner, options):
    """Return the losses of the first three steps, from seed 0."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        trainer = ts.Trainer(resolve_family(family), learner, options | {"train.tasks": 4, "train.device": "cpu"})
        return [float(trainer.step()) for _ in range(3)]


def compute_added_pins(family, learner, options):
    """Return the losses of the first three steps from seed 0, and then the `nll` of two test episodes."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        trainer = ts.Trainer(family, learner, options | {"train.tasks": 4, "train.device": "cpu"})
        losses = [float(trainer.step()) for _ in range(3)]
    family_options = {key: value for key, value in options.items() if key.startswith("family.")}
    (row,) = ts.evaluate(trainer.learner, family, episodes=2, options=family_options, progress=False).only("nll")
    return [*losses, row.mean]


def compute_scores(run_directory, family):
    """Return the mean of each metric over two test episodes."""
    results = ts.evaluate(run_directory, create_text_family() if family == "text" else None, episodes=2, progress=False)
    return {f"{row.family} {row.metric}": row.mean for row in results}


def tile_weights(tensor):
    """Repeat the first values of a large tensor, so that the archive compresses."""
    if not tensor.is_floating_point():
        return tensor
    return tensor.flatten()[torch.arange(tensor.numel()) % TILE_LENGTH].reshape(tensor.shape)


def store_runs(archive_path):
    from tasksuite.storage.files import load_tensors, save_tensors  # as the pinned release names them

    scores = {}
    with TemporaryDirectory() as root, zipfile.ZipFile(archive_path, "w", zipfile.ZIP_LZMA) as archive:
        for name, (family, learner, options) in list_cases().items():
            run_directory = Path(root, name)
            run_options = options | {"train.tasks": 4, "train.val_episodes": 2}
            ts.train(resolve_family(family), learner, run_directory, steps=1, options=run_options, progress=False)
            weights, log = load_tensors(run_directory / "weights.safetensors")
            tiled_weights = {key: tile_weights(tensor) for key, tensor in weights.items()}
            save_tensors(run_directory / "weights.safetensors", tiled_weights, log)
            scores[name] = compute_scores(run_directory, family)
            for file_name in ("run.json", "weights.safetensors"):
                archive.write(run_directory / file_name, f"{name}/{file_name}")
        archive.writestr("scores.json", json.dumps(scores, indent=1))


def store_losses(path):
    losses = {name: compute_losses(*case) for name, case in list_cases().items()}
    Path(path).write_text(json.dumps(losses, indent=1) + "\n")


def store_added_pins(path):
    pins = json.loads(Path(path).read_text()) if Path(path).exists() else {}
    pins |= {name: compute_added_pins(*case) for name, case in list_added_cases().items() if name not in pins}
    Path(path).write_text(json.dumps(pins, indent=1) + "\n")


if __name__ == "__main__":
    {"runs": store_runs, "losses": store_losses, "added": store_added_pins}[sys.argv[1]](sys.argv[2])
