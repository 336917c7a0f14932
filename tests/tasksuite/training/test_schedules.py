"""The learning rate of each step, under built-in schedules and those of `torch.optim`."""

import math

import pytest

import tasksuite as ts
from tasksuite.training.recipe import Recipe
from tasksuite.training.schedules import Schedule, compute_schedule_factor


def test_cosine_warms_up_and_follows_half_period():
    factors = [compute_schedule_factor(Recipe(schedule="cosine", steps=1000), step) for step in (0, 14, 250, 500, 1000)]
    assert factors == pytest.approx([1 / 30, 0.5, (1 + math.sqrt(0.5)) / 2, 0.5, 0])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("optimizer", ["adam", "SGD"])
@pytest.mark.parametrize(
    ("schedule", "expected_factors"),
    [
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("StepLR(step_size=2, gamma=0.5)", [1, 1, 0.5, 0.5]),
        ("CosineAnnealingLR", [1, 0.853553, 0.5, 0.146447]),
        ("CosineAnnealingLR(T_max=2)", [1, 0.5, 0, 0.5]),
    ],
)
def test_learning_rate_of_each_step(optimizer, schedule, expected_factors):
    options = {"train.optimiser": optimizer, "train.schedule": schedule, "train.lr": 0.01, "train.steps": 4}
    trainer = ts.Trainer("line", "cnp", options)
    for expected_factor in expected_factors:
        trainer.step()
        assert trainer.optimizer.learning_rate / 0.01 == pytest.approx(expected_factor, abs=1e-6)


def test_scheduler_steps_once_for_all_ppo_updates():
    options = {"train.schedule": "ExponentialLR(gamma=0.5)", "train.lr": 0.01, "train.tasks": 8}
    trainer = ts.Trainer("bandit", "rl2", options)
    trainer.step()
    trainer.step()
    assert trainer.optimizer.learning_rate == 0.005


@pytest.mark.parametrize("mode", ["min", "max"])
def test_plateau_reduces_rate_only_without_improvement(mode):
    schedule = Schedule(Recipe(schedule=f"ReduceLROnPlateau(mode={mode!r}, factor=0.5, patience=0)", lr=1.0))
    rates = []
    for score in (0.5, 0.6, 0.6, 0.7):
        schedule.report_score(score)
        rates.append(schedule.set_learning_rate(0))
    assert rates == [1, 1, 0.5, 0.5]
