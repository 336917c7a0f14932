"""Training augmentation for handwritten characters."""

import torch
from torch import Tensor
from torch.nn import functional

from tasksuite.core.rng import Stream
from tasksuite.spaces import orient_images

MAX_LINEAR_CHANGE = 0.18  # of an entry of the 2 x 2 identity matrix
MAX_TRANSLATION = 0.14  # in half image widths
MAX_DISPLACEMENT = 0.06  # of each of 5 x 5 control points, in half image widths


def _sample_warp_grids(
    stream: Stream, shape: torch.Size, max_translation: float = 0.0, max_displacement: float = 0.0
) -> Tensor:
    """Return a random `grid_sample` grid for each image of a batch with the shape `image channel height width`."""
    image_count = shape[0]
    noise = stream.each(image_count).each(2).each(3).uniform(-1, 1).float()
    perturbations = torch.cat([noise[..., :2] * MAX_LINEAR_CHANGE, noise[..., 2:] * max_translation], -1)
    matrices = torch.eye(2, 3, device=noise.device) + perturbations
    grids = functional.affine_grid(matrices, list(shape), align_corners=False)
    if not max_displacement:
        return grids
    control_point_stream = stream.fork("bend").each(image_count).each(2).each(5).each(5)
    displacements = control_point_stream.uniform(-max_displacement, max_displacement).float()
    return grids + functional.interpolate(displacements, shape[-2:], mode="bicubic").movedim(1, -1)


def _resample_images(images: Tensor, grids: Tensor) -> Tensor:
    # Bilinear sampling would blur the strokes, so that training images would differ from test images.
    return functional.grid_sample(images, grids, "bicubic", align_corners=False).clamp_(0, 1)


def mirror_and_warp(x: Tensor, stream: Stream) -> Tensor:
    """Mirror each class with probability 1/2, which creates new classes, and apply a small affine warp to each image.

    Args:
        x: Images, of shape `class item channel height width`.
        stream: A scalar random stream.

    Returns:
        Images of the same shape.
    """
    class_count, item_count = x.shape[:2]
    is_mirrored = stream.fork("mirror").each(class_count).below(2).bool()
    images = torch.where(is_mirrored[:, None, None, None, None], x.flip(-1), x).flatten(0, 1)
    grids = _sample_warp_grids(stream.fork("warp"), images.shape, MAX_TRANSLATION)
    return _resample_images(images, grids).unflatten(0, (class_count, item_count))


def deform_elastically(x: Tensor, stream: Stream) -> Tensor:
    """Apply an elastic deformation per class, which creates new classes, and a smaller one per image.

    All images get the same rotation or reflection, so that similar classes remain similar.

    Args:
        x: Images, of shape `class item channel height width`.
        stream: A scalar random stream.

    Returns:
        Images of the same shape.
    """
    class_count, item_count = x.shape[:2]
    class_grids = _sample_warp_grids(stream.fork("class"), x[:, 0].shape, max_displacement=1.6 * MAX_DISPLACEMENT)
    images = orient_images(x.flatten(0, 1), int(stream.fork("turn").below(8)))
    item_grids = _sample_warp_grids(stream.fork("item"), images.shape, max_displacement=MAX_DISPLACEMENT)
    identity_matrix = torch.eye(2, 3, device=images.device)[None]
    identity_grid = functional.affine_grid(identity_matrix, list(images[:1].shape), align_corners=False)
    grids = item_grids + class_grids.repeat_interleave(item_count, 0) - identity_grid
    return _resample_images(images, grids).unflatten(0, (class_count, item_count))
