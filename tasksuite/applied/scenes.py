"""Renders Cluttered Omniglot (Michaelis et al. 2018): coloured characters at random poses on a black background."""

import math

import torch
from torch import Tensor
from torch.nn import functional

import tasksuite as ts

CHARACTER_SIZE = 1 / 3  # as a fraction of the scene's side
MAX_ROTATION = math.radians(20)
MAX_SHEAR = math.radians(10)
STROKE_THRESHOLD = 0.2  # A pixel of a drawing above this intensity is part of a stroke.
MIN_CHANNEL_VALUE = 0.15  # of a character's colour, so that it differs from the background


def _render_character_masks(drawings: Tensor, stream: ts.Stream, is_scaled: Tensor, side: int) -> Tensor:
    """Apply a random affine transformation to each drawing, and return the boolean mask of its strokes.

    `drawings` has shape `item 1 height width`, and the result has shape `item side side`.
    """
    rotation = stream.fork("turn").uniform(-MAX_ROTATION, MAX_ROTATION)
    sheared_rotation = rotation + stream.fork("shear").uniform(-MAX_SHEAR, MAX_SHEAR)
    size = CHARACTER_SIZE * 2 ** (stream.fork("size").each(2).uniform(-1, 1) * is_scaled[:, None])
    centre = stream.fork("centre").each(2).uniform(CHARACTER_SIZE - 1, 1 - CHARACTER_SIZE)
    entries = [rotation.cos(), sheared_rotation.sin(), -rotation.sin(), sheared_rotation.cos()]
    scene_to_drawing = (torch.stack(entries, 1).view(-1, 2, 2) / size[:, None]).float()
    pixel_centres = (torch.arange(side, device=scene_to_drawing.device) * 2 + 1) / side - 1
    x_offsets, y_offsets = (pixel_centres - centre.float()[..., None]).unbind(1)
    x_terms = x_offsets[..., None] * scene_to_drawing[:, None, :, 0]
    y_terms = y_offsets[..., None] * scene_to_drawing[:, None, :, 1]
    grid = x_terms[:, None] + y_terms[:, :, None]
    return functional.grid_sample(drawings, grid, align_corners=False)[:, 0] > STROKE_THRESHOLD


def sample_target_classes(pool: ts.Pool, task: ts.Stream) -> Tensor:
    """Return the class index of the character that each task segments."""
    return task.below(len(pool.sizes))


def render_scenes(
    pool: ts.Pool,
    task: ts.Stream,
    scene: ts.Stream,
    is_target_scaled: Tensor,
    character_count: int,
    side: int,
    same_drawing: bool,
) -> tuple[Tensor, Tensor]:
    """Render scenes in which the task's character lies on top of distractors from other classes.

    Args:
        pool: Drawings of characters, light on dark.
        task: The random stream of each task, of shape `task`.
        scene: The random stream of each scene, of shape `task scene`.
        is_target_scaled: Whether the task's character has a random scale, of shape `scene`. Distractors always do.
        character_count: The number of characters in a scene, including the task's.
        side: The size of a scene in pixels.
        same_drawing: Whether all scenes of a task show one drawing of its character.

    Returns:
        The images, of shape `task scene 3 side side`, and the boolean masks of the task's character, of shape
        `task scene side side`.
    """
    class_count = len(pool.sizes)
    character = scene.each(character_count)  # task scene character; the first is the task's
    target_classes = sample_target_classes(pool, task)[:, None, None]
    class_indices = (target_classes + 1 + character.fork("class").below(class_count - 1)) % class_count
    class_indices[..., :1] = target_classes
    drawing_indices = character.fork("drawing").below(pool.sizes[class_indices])
    if same_drawing:
        drawing_indices[..., :1] = ts.Stream(task.fork("drawing").keys[:, None, None]).below(pool.sizes[target_classes])
    drawings = pool.take((pool.starts[class_indices] + drawing_indices).flatten())
    is_distractor = torch.arange(character_count, device=is_target_scaled.device) > 0
    is_scaled = (is_target_scaled[:, None] | is_distractor).expand_as(class_indices)
    masks = _render_character_masks(drawings, ts.Stream(character.keys.flatten()), is_scaled.flatten(), side)
    masks = masks.view(-1, character_count, side * side)

    # Each pixel takes the colour of its highest layer. Layer 0 is the background, and the first character is on top.
    layers = torch.arange(character_count, 0, -1, dtype=torch.uint8, device=masks.device)[:, None]
    top_layers = (masks * layers).amax(1, keepdim=True).long()
    character_colours = character.fork("colour").each(3).uniform(MIN_CHANNEL_VALUE, 1).float()
    layer_colours = functional.pad(character_colours.flip(-2), (0, 0, 1, 0))
    images = layer_colours.flatten(0, 1).mT.gather(2, top_layers.expand(-1, 3, -1))
    return images.view(*scene.keys.shape, 3, side, side), masks[:, 0].reshape(*scene.keys.shape, side, side)
