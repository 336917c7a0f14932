import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers

import tasksuite as ts
from tasksuite.rl.observations import WrapperHints, create_converter
from tasksuite.rl.vector_env import get_wrapper_hints

HEIGHT = 20
WIDTH = 24
FRAMES = np.random.default_rng(0).integers(0, 256, (8, HEIGHT, WIDTH, 3), np.uint8)


class ImageEnv(gymnasium.Env):
    """Returns `FRAMES` in order, cropped to `side` unless that is None."""

    action_space = spaces.Discrete(2)

    def __init__(self, side=None):
        self.frames = FRAMES[:, :side, :side]
        self.observation_space = spaces.Box(0, 255, self.frames.shape[1:], np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.frames[0], {}

    def step(self, action):
        self.step_count += 1
        return self.frames[self.step_count], float(action), self.step_count == 7, False, {}


def transform_observations(env, function):
    space = spaces.Box(function(env.observation_space.low), function(env.observation_space.high), dtype=np.uint8)
    return wrappers.TransformObservation(env, function, space)


WRAPPERS = {
    "gray": wrappers.GrayscaleObservation,
    "gray_keep_dim": lambda env: wrappers.GrayscaleObservation(env, keep_dim=True),
    "stack_2": lambda env: wrappers.FrameStackObservation(env, 2),
    "stack_3": lambda env: wrappers.FrameStackObservation(env, 3),
    "stack_6": lambda env: wrappers.FrameStackObservation(env, 6),
    "channels_first": lambda env: transform_observations(env, lambda pixels: np.moveaxis(pixels, -1, -3)),
    "concatenate_last": lambda env: transform_observations(env, lambda stack: np.concatenate(stack, -1)),
    "float": lambda env: wrappers.DtypeObservation(env, np.float32),
    "rescale": lambda env: wrappers.RescaleObservation(env, np.float32(0), np.float32(1)),
    "time_limit": lambda env: wrappers.TimeLimit(env, 9),
}


def apply_wrappers(env, names):
    for name in names.split():
        env = WRAPPERS[name](env)
    return env


@pytest.mark.parametrize(
    ("space", "observation", "expected"),
    [
        (spaces.Discrete(3, start=5), 6, 1),
        (spaces.Box(0, 9, (2, 2)), [[1, 2], [3, 4]], [1, 2, 3, 4]),
        (spaces.Box(0, 255, (1, 2, 3), np.uint8), [[[255, 0, 0], [0, 0, 51]]], [[[1, 0]], [[0, 0]], [[0, 0.2]]]),
        (spaces.Dict(a=spaces.Discrete(2), b=spaces.Box(0, 9, (1,))), {"a": 1, "b": [7]}, [0, 1, 7]),
    ],
)
def test_observation_becomes_index_vector_or_image(space, observation, expected):
    converter = create_converter(space, WrapperHints())
    assert np.asarray(converter.convert(observation)).tolist() == expected
    assert converter.space.shape == np.shape(expected)


@pytest.mark.parametrize("side", [None, 8])
@pytest.mark.parametrize(
    ("names", "frame_count"),
    [
        ("", 1),
        ("gray", 1),
        ("gray_keep_dim", 1),
        ("gray_keep_dim channels_first", 1),
        ("gray float rescale", 1),
        ("channels_first", 1),
        ("float", 1),
        ("float rescale", 1),
        ("stack_3", 3),
        ("stack_3 float time_limit", 3),
        ("stack_3 channels_first", 3),
        ("stack_2 concatenate_last", 2),
        ("channels_first stack_3", 3),
        ("gray stack_3", 3),
        ("gray stack_6", 6),
        ("gray_keep_dim stack_6", 6),
        ("gray float rescale stack_6", 6),
    ],
)
def test_wrapped_image_becomes_scaled_channels_first(names, frame_count, side):
    env = apply_wrappers(ImageEnv(side), names)
    converter = create_converter(env.observation_space, get_wrapper_hints(env))
    env.reset(seed=0)
    observation = [env.step(0)[0] for _ in range(7)][-1]

    frames = FRAMES[-frame_count:, :side, :side] / 255
    if "gray" in names:
        frames = frames @ np.array([[0.2125], [0.7154], [0.0721]])
    expected = np.concatenate(frames.transpose(0, 3, 1, 2))
    assert converter.space == spaces.Box(0, 1, expected.shape)
    np.testing.assert_allclose(converter.convert(observation), expected, atol=1.01 / 255)


@pytest.mark.parametrize(
    ("space", "expected_shape"),
    [
        (spaces.Box(0, 255, (32, 32), np.uint8), (1, 32, 32)),
        (spaces.Box(0, 255, (40, 32, 32), np.uint8), (40, 32, 32)),
        (spaces.Box(0, 255, (32, 32, 40), np.uint8), (40, 32, 32)),
        (spaces.Box(0, 255, (4, 32, 32, 3), np.uint8), (12, 32, 32)),
        (spaces.Box(0, 1, (32, 48, 3)), (3, 32, 48)),
        (spaces.Dict(pixels=spaces.Box(0, 255, (32, 32, 3), np.uint8)), (3, 32, 32)),
        (spaces.Box(0, 2, (19, 19), np.uint8), (361,)),
        (spaces.Box(0, 1, (30, 16)), (480,)),
        (spaces.Box(-5, 5, (20, 20, 6)), (2400,)),
    ],
    ids=str,
)
def test_shape_and_bounds_identify_images_without_wrappers(space, expected_shape):
    assert create_converter(space, WrapperHints()).space.shape == expected_shape


def test_stack_of_byte_vectors_is_not_an_image():
    env = ImageEnv()
    env.observation_space = spaces.Box(0, 255, (128,), np.uint8)
    env = wrappers.TimeLimit(wrappers.FrameStackObservation(env, 16), 9)
    assert create_converter(env.observation_space, get_wrapper_hints(env)).space.shape == (16 * 128,)


def test_image_beside_state_is_scaled_within_the_vector():
    space = spaces.Dict(pixels=spaces.Box(0, 255, (1, 1, 3), np.uint8), state=spaces.Box(0, 255, (1,)))
    converter = create_converter(space, WrapperHints())
    assert converter.convert({"pixels": [[[255, 51, 0]]], "state": [102]}).tolist() == [1, 0.2, 0, 102]
    assert converter.space.high.tolist() == [1, 1, 1, 255]


def create_image_env(rng, names="", shots=1):
    return apply_wrappers(ImageEnv(), names)


@pytest.mark.parametrize(
    ("names", "expected_shape", "expected_high"),
    [
        ("", (3, HEIGHT, WIDTH), 1),
        ("gray", (HEIGHT * WIDTH,), 255),
        ("stack_2", (2 * HEIGHT * WIDTH * 3,), 255),
        ("gray stack_3", (3, HEIGHT, WIDTH), 1),
    ],
)
def test_adapter_version_1_keeps_format_1_inputs(names, expected_shape, expected_high):
    inputs = ts.family(create_image_env, names=names, adapter_version=1).spec.inputs
    assert inputs == spaces.Box(0, expected_high, expected_shape)


@pytest.mark.slow
def test_rl2_trains_on_stacked_frames():
    trainer = ts.Trainer(ts.family(create_image_env, names="stack_3"), "rl2", {"train.tasks": 2})
    assert trainer.learner.options.backbone == "conv4-item"
    assert -7 <= trainer.step() < 0
