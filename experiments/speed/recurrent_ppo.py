"""Compare RL² with sb3-contrib's RecurrentPPO on the bandit with 5 arms and 100 pulls.

    python experiments/speed/recurrent_ppo.py tune [SETTING ...]   Train each of the peer's settings for two minutes.
    python experiments/speed/recurrent_ppo.py race                 Time our recipe and the best setting, seed by seed.

Each trains on one thread, and is timed in CPU seconds from its first step. Every trial is a new task, so the mean
return of the last 1,024 training trials is a held-out score. The peer runs through `ts.TrialEnv`.
"""

import json
import sys
from collections import deque
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from time import process_time
from typing import Any

import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

import tasksuite as ts

RESULTS_PATH = Path(__file__).with_name("recurrent_ppo.json")
PULL_COUNT = 100
WINDOW_SIZE = 1024
RETURN_THRESHOLDS = (65, 70, 75)
SEEDS = (1, 2, 3)
TUNING_SECONDS = 120
TIMEOUT_SECONDS = 400
BASE_SETTING = {
    "trials": 64,
    "minibatches": 2,
    "epochs": 4,
    "lr": 5e-3,
    "discount": 0.9,
    "smoothing": 0.5,
    "width": 32,
    "entropy": 0.01,
    "shared": False,
}
SETTING_OVERRIDES: dict[str, dict[str, Any]] = {
    "start": {},
    "faster": {"lr": 0.015},
    "shared": {"shared": True},
    "larger": {"trials": 256},
    "farther": {"discount": 0.99, "smoothing": 0.3},
    "fastest": {"lr": 0.04},
    "fewer passes": {"lr": 0.025, "minibatches": 1, "epochs": 3},
    "nearer": {"lr": 0.015, "discount": 0.8, "smoothing": 0.3, "trials": 128},
}
# A training loop yields an empty list once it is set up, and then the returns of the trials of each step.
TrainingLoop = Iterator[list[float]]


def train_rl2(seed: int) -> TrainingLoop:
    trainer = ts.Trainer("bandit", "rl2", {"family.shots": PULL_COUNT, "train.seed": seed, "train.device": "cpu"})
    yield []
    for _ in range(trainer.recipe.steps):
        mean_return = -trainer.step()
        yield [mean_return] * trainer.recipe.tasks


def train_recurrent_ppo(seed: int, setting_name: str) -> TrainingLoop:
    setting = BASE_SETTING | SETTING_OVERRIDES[setting_name]
    timesteps_per_update = setting["trials"] * PULL_COUNT
    envs = VecMonitor(DummyVecEnv([lambda: ts.TrialEnv("bandit", shots=PULL_COUNT)] * setting["trials"]))
    model = RecurrentPPO(
        "MlpLstmPolicy",
        VecNormalize(envs, norm_obs=False, gamma=setting["discount"]),
        learning_rate=setting["lr"],
        n_steps=PULL_COUNT,
        batch_size=timesteps_per_update // setting["minibatches"],
        n_epochs=setting["epochs"],
        gamma=setting["discount"],
        gae_lambda=setting["smoothing"],
        ent_coef=setting["entropy"],
        stats_window_size=setting["trials"],
        policy_kwargs={
            "lstm_hidden_size": setting["width"],
            "shared_lstm": setting["shared"],
            "enable_critic_lstm": not setting["shared"],
            "net_arch": [],
        },
        seed=seed,
        device="cpu",
    )
    yield []
    while True:
        model.learn(timesteps_per_update, reset_num_timesteps=False)
        yield [float(info["r"]) for info in model.ep_info_buffer or ()]


def time_training(loop: TrainingLoop, timeout: float, thresholds: tuple[int, ...] = ()) -> dict[str, Any]:
    """Return the seconds until each return threshold, and the mean return at the last one or at the timeout."""
    recent_returns = deque(next(loop), WINDOW_SIZE)
    seconds_by_threshold: dict[int, float] = {}
    trial_count = 0
    start_time = process_time()
    for returns in loop:
        recent_returns.extend(returns)
        trial_count += len(returns)
        seconds = process_time() - start_time
        for threshold in thresholds:
            if len(recent_returns) == WINDOW_SIZE and fmean(recent_returns) >= threshold:
                seconds_by_threshold.setdefault(threshold, round(seconds, 1))
        if seconds > timeout or (thresholds and thresholds[-1] in seconds_by_threshold):
            break
    return {"seconds to": seconds_by_threshold, "return": round(fmean(recent_returns), 2), "trials": trial_count}


def save_result(section: str, name: str, result: dict[str, Any]) -> None:
    print(name, result, flush=True)
    results = json.loads(RESULTS_PATH.read_text()) if RESULTS_PATH.exists() else {}
    results.setdefault(section, {})[name] = result
    results["versions"] = {package: version(package) for package in ("torch", "sb3-contrib")}
    RESULTS_PATH.write_text(json.dumps(results, indent=1) + "\n")


def main(command: str = "", *setting_names: str) -> None:
    torch.set_num_threads(1)
    if command == "tune":
        for name in setting_names or SETTING_OVERRIDES:
            result = time_training(train_recurrent_ppo(0, name), TUNING_SECONDS)
            save_result("tuning", name, {"setting": BASE_SETTING | SETTING_OVERRIDES[name], **result})
    elif command == "race":
        tuning_results = json.loads(RESULTS_PATH.read_text())["tuning"]
        best_name = max(tuning_results, key=lambda name: tuning_results[name]["return"])
        for seed in SEEDS:
            loops = {"tasksuite": train_rl2(seed), f"RecurrentPPO ({best_name})": train_recurrent_ppo(seed, best_name)}
            for name, loop in loops.items():
                save_result("race", f"{name}, seed {seed}", time_training(loop, TIMEOUT_SECONDS, RETURN_THRESHOLDS))
    else:
        raise SystemExit(__doc__)


if __name__ == "__main__":
    main(*sys.argv[1:])
