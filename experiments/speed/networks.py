"""The peers' networks, and typical user networks to which nothing in tasksuite is tuned."""

import torch
from torch import Tensor, nn


def build_mlp() -> nn.Sequential:
    return nn.Sequential(nn.Linear(1, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU())


def build_conv4(track_running_stats: bool = True, channels: int = 1) -> nn.Sequential:
    layers: list[nn.Module] = []
    for in_channels in (channels, 64, 64, 64):
        norm = nn.BatchNorm2d(64, track_running_stats=track_running_stats)
        layers += [nn.Conv2d(in_channels, 64, 3, padding=1), norm, nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten())


def build_resnet18(track_running_stats: bool) -> nn.Module:
    """Return torchvision's ResNet-18 without its classifier. `vmap` needs `track_running_stats=False`."""
    from torchvision.models import resnet18

    network = resnet18(norm_layer=lambda channels: nn.BatchNorm2d(channels, track_running_stats=track_running_stats))
    network.fc = nn.Identity()
    return network


class VisionTransformer(nn.Module):
    """A small vision transformer for colour images of 32 x 32 pixels."""

    def __init__(self) -> None:
        super().__init__()
        self.patch_embedding = nn.Conv2d(3, 96, 8, 8)
        self.position_embedding = nn.Parameter(0.02 * torch.randn(16, 96))
        layer = nn.TransformerEncoderLayer(96, 4, 192, 0.0, "gelu", batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.patch_embedding(x).flatten(2).mT + self.position_embedding
        return self.encoder(tokens).mean(1)


class TextLSTM(nn.Module):
    """A bidirectional LSTM over tokens from a vocabulary of 2,000."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(2000, 64)
        self.lstm = nn.LSTM(64, 64, batch_first=True, bidirectional=True)

    def forward(self, x: Tensor) -> Tensor:
        outputs, _ = self.lstm(self.embedding(x))
        return outputs.mean(1)
