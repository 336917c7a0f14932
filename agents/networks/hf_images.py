"""Features of Hugging Face image models, as each model's reference usage computes them."""

from typing import Any

import torch
from torch import Tensor, nn

_CLASS_TOKEN_NAMES = ("cls_token", "class_embedding", "class_token")


class ImageModel(nn.Module):
    """Returns one feature vector per image from a Hugging Face vision model.

    It is the model's projection or pooled output; failing those, its class token, or the mean of its patches.

    Args:
        model: The Hugging Face model.
        paired: Whether it has an image tower and a text tower, as CLIP does.
        pooled: Whether the checkpoint has the weights of the model's pooler.
        version: The feature version. Version 1 takes the first token even if it is a patch.
    """

    def __init__(self, model: Any, paired: bool, pooled: bool, version: int = 2) -> None:
        super().__init__()
        self.model = model
        self.paired = paired
        self.pooled = pooled
        parameter_names = [name for name, _ in model.named_parameters()]
        self._takes_first_token = version == 1 or any(name.endswith(_CLASS_TOKEN_NAMES) for name in parameter_names)
        self._masks_patches = model.config.model_type == "vit_mae"
        if self._masks_patches:
            model.config.mask_ratio = 0.0

    def _create_inputs(self, pixels: Tensor) -> dict[str, Tensor]:
        if not self._masks_patches:
            return {"pixel_values": pixels}
        # ViT-MAE sorts its patches by `noise`, even when it masks none.
        patch_count = pixels.shape[-2:].numel() // self.model.config.patch_size**2
        noise = torch.arange(patch_count, dtype=torch.float32, device=pixels.device).expand(len(pixels), -1)
        return {"pixel_values": pixels, "noise": noise}

    def compute_hidden_states(self, pixels: Tensor) -> Tensor:
        """Return the last layer's tokens or feature map."""
        return getattr(self.model, "vision_model", self.model)(**self._create_inputs(pixels)).last_hidden_state

    def forward(self, pixels: Tensor) -> Tensor:
        output = (self.model.get_image_features if self.paired else self.model)(**self._create_inputs(pixels))
        if self.model.config.model_type.startswith("dinov2"):  # Its own classifier reads the patches' mean too.
            first_patch_index = 1 + getattr(self.model.config, "num_register_tokens", 0)
            states = output.last_hidden_state
            return torch.cat([states[:, 0], states[:, first_patch_index:].mean(1)], 1)
        if output.get("image_embeds") is not None:
            return output.image_embeds
        if self.pooled and output.get("pooler_output") is not None:
            return output.pooler_output.flatten(1)
        states = output.last_hidden_state
        if states.ndim == 4:
            return states.mean((2, 3))
        return states[:, 0] if self._takes_first_token else states.mean(1)
