"""PPO and TRPO."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.training.objective import compute_flat_gradient
from tasksuite.training.policy_updates import _sum_exact_divergence, compute_ppo_loss, create_fisher_product

SHORT_TRIALS = {"family.horizon": 5, "family.shots": 4, "train.queries": 4, "train.tasks": 8, "train.val_episodes": 8}


def test_exact_divergence_ignores_actions_with_probability_zero():
    old_policy = ts.Categorical(torch.tensor([[[0.0, 0.0, -torch.inf]]]))
    new_policy = ts.Categorical(torch.tensor([[[0.25, 0.75, 0.0]]]).log())
    trials = SimpleNamespace(policy=old_policy, mask=torch.ones(1, 1, dtype=torch.bool))
    assert_close(_sum_exact_divergence(new_policy, trials), torch.tensor(4 / 3).log() / 2)


def test_fisher_product_matches_explicit_matrix():
    options = {"family.shots": 2, "family.horizon": 2, "train.tasks": 2, "train.repeats": 1}
    (strategy,) = ts.Trainer("tabular-mdp", "maml", options).strategies
    trials = strategy.play_trials(0)
    rows = []
    for log_prob in trials.replay(strategy.learner).log_prob(trials.actions).flatten():
        gradients = torch.autograd.grad(log_prob, strategy.parameters, retain_graph=True, materialize_grads=True)
        rows.append(parameters_to_vector(gradients))
    jacobian = torch.stack(rows)
    vector = torch.randn(jacobian.shape[1], generator=torch.Generator().manual_seed(0))
    product = create_fisher_product(strategy.learner, strategy.parameters, trials)(vector)
    assert_close(product, jacobian.T @ (jacobian @ vector) / len(jacobian), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("max_kl", [0.001, 0.02])
def test_trpo_step_improves_surrogate_and_approaches_kl_limit(max_kl):
    options = SHORT_TRIALS | {"train.update": "trpo", "train.kl": max_kl, "train.tasks": 32}
    trainer = ts.Trainer("navigation", "maml", options)
    trials = trainer.strategies[0].play_trials(0)
    old_policy = trials.replay(trainer.learner)
    trainer.step()
    new_policy = trials.replay(trainer.learner)
    divergences = torch.distributions.kl_divergence(
        torch.distributions.Normal(*old_policy), torch.distributions.Normal(*new_policy)
    )
    assert 0.2 * max_kl < divergences.sum(-1)[trials.mask].mean() <= max_kl
    improvements = (new_policy.log_prob(trials.actions) - trials.log_prob).expm1() * trials.advantages
    assert improvements[trials.mask].sum() > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options", "distribution"),
    [
        ("navigation", SHORT_TRIALS, torch.distributions.Normal),
        ("bandit", {"train.tasks": 16}, lambda logits: torch.distributions.Categorical(logits=logits)),
    ],
)
def test_trpo_never_exceeds_kl_limit(family, options, distribution):
    max_kl = 0.02
    trainer = ts.Trainer(family, "maml", options | {"train.update": "trpo", "train.kl": max_kl})
    divergences = []
    for step in range(10):
        trials = trainer.strategies[0].play_trials(step)
        old_policy = trials.replay(trainer.learner)
        trainer.step()
        new_policy = trials.replay(trainer.learner)
        exact_divergences = torch.distributions.kl_divergence(distribution(*old_policy), distribution(*new_policy))
        divergences.append(exact_divergences[trials.mask].sum().item() / trials.mask.sum().item())
        log_ratios = (new_policy.log_prob(trials.actions) - trials.log_prob)[trials.mask]
        divergences.append((log_ratios.expm1() - log_ratios).mean().item())
    assert 0.5 * max_kl < max(divergences) <= max_kl * (1 + 1e-4)


def test_ppo_clips_ratio_only_in_direction_of_advantage():
    (strategy,) = ts.Trainer("bandit", "rl2", {"train.tasks": 8, "train.critic": 0}).strategies
    trials = strategy.play_trials(0)

    def compute_gradient_norm(log_ratios):
        shifted_trials = trials._replace(log_prob=trials.log_prob - log_ratios)
        loss = compute_ppo_loss(strategy.learner, shifted_trials, strategy.recipe)
        return compute_flat_gradient(loss, strategy.parameters)[:-1].norm()

    assert compute_gradient_norm(0.3 * trials.advantages.sign()) == 0
    assert compute_gradient_norm(-0.3 * trials.advantages.sign()) > 0


@pytest.mark.slow
@pytest.mark.parametrize(("learner", "update"), [("rl2", "ppo"), ("maml", "trpo")])
def test_interrupted_run_resumes_exactly(learner, update, tmp_path, monkeypatch):
    options = SHORT_TRIALS | {"train.update": update, "train.validate_every": 2}
    expected = ts.train("navigation", learner, steps=4, options=options)
    take_step = ts.Trainer.step

    def take_step_or_interrupt(trainer):
        if trainer.steps == 3:
            raise KeyboardInterrupt
        return take_step(trainer)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ts.Trainer, "step", take_step_or_interrupt)
        ts.train("navigation", learner, tmp_path, steps=4, options=options)
    resumed = ts.train("navigation", learner, tmp_path, steps=4, options=options)
    assert resumed.log == expected.log
    assert_close(resumed.learner.state_dict(), expected.learner.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train.update": "trpo"}, "second derivatives"),
        ({"train.tasks": 1}, "at least 2"),
        ({"train.precision": "bfloat16"}, "float32"),
    ],
)
def test_options_that_would_train_incorrectly_are_rejected(options, message):
    with pytest.raises(ts.UsageError, match=message):
        ts.Trainer("bandit", "rl2", options)


@pytest.mark.slow
def test_chunked_policy_gradient_equals_full_gradient():
    (unchunked,) = ts.Trainer("navigation", "rl2", SHORT_TRIALS | {"train.chunk": 8}).strategies
    (chunked,) = ts.Trainer("navigation", "rl2", SHORT_TRIALS | {"train.chunk": 3}).strategies
    assert_close(unchunked.compute_gradient(0), chunked.compute_gradient(0))


def test_zero_initialized_head_is_trained_without_inner_steps():
    trainer = ts.Trainer("control", "maml", SHORT_TRIALS | {"learner.inner_steps": 0})
    head_weight = trainer.learner.network.head.out.weight
    assert trainer.learner.options.head == "zero"
    assert not head_weight.any()
    trainer.step()
    assert head_weight.any()


@pytest.fixture(scope="module")
def dark_room_run():
    options = {"family.horizon": 3, "train.tasks": 2, "train.val_episodes": 2}
    return ts.train("dark-room", "rl2", steps=1, options=options)


@pytest.mark.slow
def test_policy_is_evaluated_in_larger_room(dark_room_run):
    assert ts.evaluate(dark_room_run, episodes=2, options={"family.side": 12})[0].family_options["side"] == 12


def test_policy_is_rejected_on_different_action_space(dark_room_run):
    with pytest.raises(ts.UsageError, match="Train a run on"):
        ts.evaluate(dark_room_run, "navigation")
