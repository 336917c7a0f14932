"""Smoke-test every compatible family and learner: `python experiments/pairs.py [FAMILY ...]`.

Each pair is trained for two steps and evaluated on two episodes. Episodes are small, but the networks are those of the
recipes. A family whose data are missing is skipped, and nothing is downloaded. The exit status is 1 if a pair fails.
"""

import math
import sys
from time import monotonic
from unittest.mock import patch

import tasksuite as ts
from tasksuite.sampling.plan import get_sampling_plan

TRAIN_OPTIONS = {"train.val_episodes": 2, "train.tasks": 2}
LONG_HORIZON_FAMILIES = ("navigation", "control", "cheetah", "metaworld")


def get_small_options(family_name: str) -> dict[str, int]:
    """Return family options that make the episodes small."""
    if family_name in LONG_HORIZON_FAMILIES:
        return {"horizon": 5, "shots": 2}
    family = ts.family(family_name)
    if family.spec.feedback == "rewards":
        return {"shots": 2}
    ways, _ = family.size
    return {"ways": 3, "queries": 1} if ways else {}


def run_pair(family_name: str, learner_name: str) -> None:
    """Train the learner if it needs training, and evaluate it. Raises an exception if either fails."""
    family_options = get_small_options(family_name)
    family = ts.family(family_name, **family_options)
    learner = ts.learner(learner_name, family)
    model: str | ts.Run = learner_name
    if not learner.ready:
        if "train" not in family.splits:
            return
        options = TRAIN_OPTIONS | {f"family.{key}": value for key, value in family_options.items()}
        ways, _ = family.size
        if ways and get_sampling_plan(family, "train") and learner.traits.is_episodic:
            options["train.pool"] = 4
        model = ts.train(family_name, learner_name, steps=2, options=options, progress=False)
    score = ts.evaluate(model, family, episodes=2, progress=False)[0].mean
    if not math.isfinite(score):
        raise ArithmeticError(f"The score is {score}.")


def has_local_data(family_name: str) -> bool:
    """Return whether the family can build an episode while downloads are disabled."""
    try:
        with patch("pooch.retrieve", side_effect=OSError), patch("urllib.request.urlopen", side_effect=OSError):
            ts.family(family_name).episodes("test", [0])
    except ts.UsageError:
        return False
    return True


def main(family_names: list[str]) -> int:
    catalogue = ts.catalogue()
    exit_status = 0
    for family_name in family_names or [entry["name"] for entry in catalogue.families]:
        if not has_local_data(family_name):
            print(f"{family_name}: skipped, because its data are missing", flush=True)
            continue
        start_time = monotonic()
        learner_names = [pair["learner"] for pair in catalogue.pairs if pair["runs"] and pair["family"] == family_name]
        for learner_name in learner_names:
            try:
                run_pair(family_name, learner_name)
            except Exception as error:
                exit_status = 1
                print(f"FAILED {family_name} {learner_name}: {type(error).__name__}: {error}", flush=True)
        print(f"{family_name}: {len(learner_names)} learners in {monotonic() - start_time:.0f} s", flush=True)
    return exit_status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
