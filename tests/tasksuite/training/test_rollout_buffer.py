"""Recorded trials and their advantages, tested against exact enumeration of a tiny MDP."""

from itertools import product

import pytest
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.predictions import Categorical, concatenate_predictions
from tasksuite.protocol.metrics import RETURN, compute_task_scores
from tasksuite.training.objective import compute_flat_gradient
from tasksuite.training.policy_updates import compute_ppo_loss
from tasksuite.training.recipe import Recipe
from tasksuite.training.rollout_buffer import collect_trials, compute_trial_advantages, find_novel_outcomes


class ScriptedEpisode:
    """An episode in which task `i` takes the actions `action_sequences[i]`, whatever the learner predicts."""

    def __init__(self, episode, action_sequences):
        self.episode = episode
        self.action_sequences = action_sequences

    def start(self):
        self.remaining_actions = self.action_sequences
        return self.episode.start()

    def step(self, prediction, stream):
        action_count = prediction.point().shape[1]
        actions = self.remaining_actions[:, :action_count]
        self.remaining_actions = self.remaining_actions[:, action_count:]
        return self.episode.step(Categorical.from_labels(actions, 2), stream)


class EnumeratedTask:
    """MAML on one task with fixed noise, whose trial is short enough to enumerate every sequence of actions."""

    def __init__(self, sizes, action_count):
        self.family = ts.family("tabular-mdp", states=2, actions=2, horizon=2, **sizes)
        self.learner = ts.learner("maml", self.family, {"inner_lr": 0.3})
        self.parameters = list(self.learner.parameters())
        self.action_sequences = torch.tensor(list(product(range(2), repeat=action_count)))

    def create_episode(self, action_sequences):
        return ScriptedEpisode(self.family.episodes("train", [5] * len(action_sequences)), action_sequences)

    def compute_probabilities_and_returns(self):
        transcript = ts.play(self.learner, self.create_episode(self.action_sequences))
        probabilities = concatenate_predictions(transcript.predictions).log_prob(self.action_sequences).sum(1).exp()
        assert probabilities.sum().item() == pytest.approx(1, abs=1e-5)
        return probabilities, compute_task_scores(RETURN, transcript)

    def compute_expected_return(self):
        probabilities, returns = self.compute_probabilities_and_returns()
        return (probabilities * returns).sum()

    def compute_exact_gradient(self):
        return compute_flat_gradient(self.compute_expected_return().float(), self.parameters)[:-1]

    def compute_mean_estimated_gradient(self, **train_options):
        """Return the expectation of training's gradient estimate."""
        recipe = Recipe(repeats=2, discount=1, smoothing=1, critic=0, **train_options)
        probabilities, _ = self.compute_probabilities_and_returns()
        # A trial's baseline is another trial of its task, so every pair is played and weighted by its probability.
        pairs = torch.cartesian_prod(*[torch.arange(len(self.action_sequences))] * 2)
        seeds = pairs.flatten()
        episode = self.create_episode(self.action_sequences[seeds])
        trials = collect_trials(self.learner, episode, seeds, recipe)
        with torch.no_grad():
            advantages, _ = compute_trial_advantages(ts.play(self.learner, episode, seeds), self.family.spec, recipe)
        assert_close(trials.advantages, advantages / advantages.square().mean().sqrt())
        weights = probabilities.detach()[pairs].prod(1).repeat_interleave(2)[:, None] * advantages.numel() / 2
        loss = compute_ppo_loss(self.learner, trials._replace(advantages=advantages * weights), recipe)
        return -compute_flat_gradient(loss, self.parameters)[:-1]


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{"shots": 2, "updates": 1}, {"shots": 1, "updates": 2}, {"shots": 3}], ids=str)
def test_maml_meta_gradient_is_unbiased(sizes):
    task = EnumeratedTask(sizes, action_count=6)
    exact_gradient = task.compute_exact_gradient()
    exact_norm = exact_gradient.norm()
    assert (task.compute_mean_estimated_gradient() - exact_gradient).norm() < 1e-3 * exact_norm

    # A central finite difference confirms the exact gradient.
    initial_weights = parameters_to_vector(task.parameters).detach()
    expected_returns = []
    for distance in (0.01, -0.01):
        vector_to_parameters(initial_weights + distance * exact_gradient / exact_norm, task.parameters)
        expected_returns.append(task.compute_expected_return().item())
    assert (expected_returns[0] - expected_returns[1]) / 0.02 == pytest.approx(exact_norm.item(), rel=0.02)


def test_meta_gradient_is_biased_without_emaml_term():
    task = EnumeratedTask({"shots": 1, "updates": 1}, action_count=4)
    exact_gradient = task.compute_exact_gradient()
    assert (task.compute_mean_estimated_gradient(credit=0) - exact_gradient).norm() > 0.05 * exact_gradient.norm()


@pytest.mark.slow
@pytest.mark.parametrize("learner", ["rl2", "transformer", "maml"])
@pytest.mark.parametrize("family", ["bandit", "tabular-mdp", "navigation"])
def test_replay_reproduces_behaviour_policy(family, learner):
    sizes = {"family.horizon": 6, "family.reach": 0.08} if family == "navigation" else {"family.shots": 3}
    trainer = ts.Trainer(family, learner, sizes | {"train.tasks": 8, "train.repeats": 1})
    all_trials = trainer.strategies[0].play_trials(0)
    assert all_trials.mask.all() == (family != "navigation"), "Some navigation rollouts must terminate early."
    for trials in (all_trials, all_trials.select_tasks(torch.tensor([6, 1]))):
        log_prob = trials.replay(trainer.learner).log_prob(trials.actions)
        assert_close(log_prob[trials.mask], trials.log_prob[trials.mask], atol=1e-4, rtol=0)


def test_training_rollouts_ignore_test_steps():
    options = {"learner.inner_lr": 3, "train.tasks": 16}
    expected = ts.Trainer("bandit", "maml", options).strategies[0].play_trials(0)
    trials = ts.Trainer("bandit", "maml", options | {"learner.test_steps": 0}).strategies[0].play_trials(0)
    assert_close(trials.log_prob, expected.log_prob)


def test_value_targets_are_standardized_trial_returns():
    trainer = ts.Trainer("bandit", "rl2", {"train.discount": 1, "train.smoothing": 1, "train.tasks": 64})
    trials = trainer.strategies[0].play_trials(0)
    first_targets = trials.value_targets[:, 0]
    standardized_returns = (trials.returns - trials.returns.mean()) / trials.returns.std()
    assert_close(first_targets / first_targets.std(), standardized_returns.float())
    assert first_targets.std() == pytest.approx(1, abs=0.02)
    assert trainer.learner.training


@pytest.fixture(scope="module")
def dark_room_transcript():
    family = ts.family("dark-room", shots=3)
    return ts.play(ts.learner("random", family), family.episodes("train", range(6)))


def test_only_first_visit_to_cell_is_novel(dark_room_transcript):
    is_novel = torch.cat(find_novel_outcomes(dark_room_transcript.rounds), 1)
    for task in range(6):
        cells = [tuple(round_.support.after[task, 0].tolist()) for round_ in dark_room_transcript.rounds[1:]]
        assert is_novel[task, :-1].tolist() == [cell not in cells[:index] for index, cell in enumerate(cells)]


def test_novelty_bonus_raises_advantage_of_novel_outcomes(dark_room_transcript):
    spec = ts.family("dark-room", shots=3).spec
    plain_advantages, _ = compute_trial_advantages(dark_room_transcript, spec, Recipe(novelty=0, discount=0))
    bonus_advantages, _ = compute_trial_advantages(dark_room_transcript, spec, Recipe(novelty=1, discount=0))
    changes = bonus_advantages - plain_advantages
    is_novel = torch.cat(find_novel_outcomes(dark_room_transcript.rounds), 1)
    assert changes[is_novel].mean() > 0.3
    assert changes[~is_novel].mean() < 0
