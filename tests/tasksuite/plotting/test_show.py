from dataclasses import dataclass

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from PIL import Image, ImageSequence

import tasksuite as ts
from tasksuite.plotting.recording import MAX_FRAME_COUNT, record_trial
from tasksuite.rl.interface import Interface


class CounterEnv(gymnasium.Env):
    """The last element of its observation counts the steps, and so does the red channel of its frames."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}  # noqa: RUF012
    action_space = Discrete(2)

    def __init__(self, shape, length, renders):
        self.observation_space = Box(0, 255, shape)
        self.length = length
        self.render_mode = "rgb_array" if renders else None

    def get_observation(self):
        observation = np.zeros(self.observation_space.shape, np.float32)
        observation.flat[-1] = self.step_count
        return observation

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return self.get_observation(), {}

    def step(self, action):
        self.step_count += 1
        return self.get_observation(), float(action), False, self.step_count == self.length, {}

    def render(self):
        return np.full((8, 8, 3), (min(255, 60 * self.step_count), 0, 0), np.uint8)


@dataclass(frozen=True)
class CounterFamily(ts.Interactive):
    shots: int = 2
    shape: tuple[int, ...] = (6,)
    length: int = 4
    renders: bool = False

    @property
    def interface(self):
        return Interface(Box(0, 255, self.shape), CounterEnv.action_space)

    @property
    def longest(self):
        return self.length

    def simulator(self, split, task, copies):
        env_factories = [lambda: CounterEnv(self.shape, self.length, self.renders)] * (len(task.keys) * copies)
        return SyncVectorEnv(env_factories, autoreset_mode=AutoresetMode.SAME_STEP)


def get_lines(axes):
    """Return each line's coordinates, of shape `point 2`, omitting single markers and legend entries."""
    return [line.get_xydata() for line in axes.lines if len(line.get_xydata()) > 1]


def get_goal(axes):
    return axes.collections[1].get_offsets()[0]


def load_frames(path):
    with Image.open(path) as gif:
        return [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("show") / "run"
    family = ts.family("navigation", horizon=5, shots=3)
    ts.train(family, "maml", directory, steps=1, options={"train.tasks": 2, "train.val_episodes": 2})
    return directory


@pytest.mark.slow
def test_run_is_plotted_before_and_after_adaptation_on_scored_episode(run_directory):
    before_axes, after_axes = ts.show(run_directory, index=2).axes
    results = ts.evaluate(run_directory, episodes=3)
    initial_return = results.only("return@0").scores[0][2]
    final_return = results.only("return").scores[0][2]
    assert before_axes.get_title().startswith(f"before adapting: return {initial_return:.4g}")
    assert after_axes.get_title().startswith(f"after 1 update: return {final_return:.4g}")
    assert len(get_lines(before_axes)) == 3
    (path,) = get_lines(after_axes)
    goal_distances = np.hypot(*(path[1:] - get_goal(after_axes)).T)
    assert -goal_distances.sum() == pytest.approx(final_return, rel=1e-4)


@pytest.mark.slow
def test_command_animates_run(run_directory, cli, tmp_path):
    status, _, _ = cli(f"show {run_directory} --out paths.gif")
    assert status == 0
    frames = load_frames(tmp_path / "paths.gif")
    assert len(frames) == 6
    assert (frames[0] != frames[-1]).any()


@pytest.mark.slow
def test_oracle_is_marked_as_ceiling_and_reaches_goal():
    figure = ts.show("dark-room", learner="oracle")
    assert figure.get_suptitle() == "oracle [ceiling] on dark-room, test episode 0"
    batch_names = [axes.get_title().partition(":")[0] for axes in figure.axes]
    assert batch_names == ["rollout 1", "rollout 2", "rollout 5", "rollout 10"]
    for axes in figure.axes:
        assert get_lines(axes)[0][-1].tolist() == get_goal(axes).tolist()


def test_bandit_plot_shows_every_pull_and_best_arm():
    (axes,) = ts.show("bandit", learner="oracle", shots=30, index=1).axes
    (best_arm_band,) = axes.patches
    (pulls,) = get_lines(axes)
    assert pulls[:, 1] == pytest.approx([best_arm_band.get_y() + best_arm_band.get_height() / 2] * 30)
    success_markers = axes.collections[-2].get_offsets()
    assert len(success_markers) == ts.evaluate("oracle", "bandit", shots=30, episodes=2).scores[0][1]


def test_mdp_plot_shows_returns_of_first_and_last_rollouts():
    return_panels = ts.show("tabular-mdp", learner="random", shots=3).axes[:2]
    scores = ts.evaluate("random", "tabular-mdp", shots=3, episodes=1).only("return@1", "return@3").scores
    assert [get_lines(axes)[0][-1, 1] for axes in return_panels] == pytest.approx(np.concatenate(scores), rel=1e-5)


def test_time_series_shows_changing_element_up_to_final_observation():
    observation_axes = ts.show(CounterFamily(), learner="random").axes[-1]
    assert get_lines(observation_axes)[0][:, 1].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(6, 7), (3, 6, 7), (6, 7, 3), (4, 6, 7)])
def test_image_observations_are_plotted_as_snapshots(shape):
    images = [axes.images[0].get_array() for axes in ts.show(CounterFamily(shape=shape)).axes]
    assert {image.shape[:2] for image in images} == {(6, 7)}
    assert [image.max() for image in images] == pytest.approx([0, 0.25, 0.5, 0.75, 1])


@pytest.mark.slow
def test_animation_shows_rendered_frames(tmp_path):
    ts.show(CounterFamily(renders=True), tmp_path / "counter.gif", learner="random")
    frames = load_frames(tmp_path / "counter.gif")
    for panel_centre in (180, 540):
        assert [frame[220, panel_centre, 0] for frame in frames] == pytest.approx([0, 60, 120, 180, 180], abs=8)


def test_long_rollout_is_subsampled_evenly_within_frame_limit():
    family = CounterFamily(shots=1, length=250, renders=True)
    learner = ts.learner("random", family)
    (batch,) = record_trial(learner, family, "test", 0, torch.tensor([0]), captures_frames=True).batches
    assert list(batch.frames) == list(range(0, 250, 4))
    assert len(batch.frames) <= MAX_FRAME_COUNT


def test_active_episode_has_one_named_row_per_class():
    (axes,) = ts.show(ts.family("glyphs", active=3, ways=3, queries=1), learner="nearest").axes
    class_labels = [label.get_text() for label in axes.get_yticklabels()[:3]]
    assert not any(label.isdigit() for label in class_labels)
    assert len(set(class_labels)) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("line --out a.gif", "An animation shows rollouts"),
        ("bandit --learner rl2 --out a.png", "Train it first"),
        ("navigation --learner thompson --out a.png", "needs"),
        ("{run} --learner oracle --out a.png", "A run has its own learner"),
        ("{run} --shots 1,2 --out a.png", "one size"),
        ("{run} --set train.lr=1 --out a.png", "no effect on a figure"),
    ],
)
def test_invalid_command_reports_cause_and_writes_no_file(arguments, message, run_directory, cli, tmp_path):
    status, _, errors = cli(f"show {arguments.format(run=run_directory)}")
    assert status == 2
    assert message in errors
    assert not list(tmp_path.iterdir())
