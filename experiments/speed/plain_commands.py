"""The peers of workloads M, as plain scripts: `python plain_commands.py FUNCTION ARGUMENT...`.

Each function imports only what it needs, because start-up is part of the measurement.
"""

import sys
from pathlib import Path
from typing import Any


def train_maml(step_count: str) -> None:
    import networks
    import plain_learners
    import torch

    model = plain_learners.MAML(networks.build_mlp(), feature_count=40, ways=0)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(int(step_count)):
        x = 10 * torch.rand(25, 30, 1) - 5
        y = (0.1 + 4.9 * torch.rand(25, 1, 1)) * (x - 3.14 * torch.rand(25, 1, 1)).sin()
        optimizer.zero_grad()
        plain_learners.compute_loss(model(x[:, :5], y[:, :5], x[:, 5:]), y[:, 5:]).backward()
        optimizer.step()


def _read_images(paths: list[Path]) -> Any:
    import numpy as np
    import torch
    from PIL import Image

    images = [np.asarray(Image.open(path).convert("RGB").resize((32, 32), Image.Resampling.LANCZOS)) for path in paths]
    return torch.from_numpy(np.stack(images)).movedim(-1, 1) / 255


def _build_backbone() -> Any:
    import networks

    return networks.build_conv4(channels=3).eval().requires_grad_(False)


def evaluate_protonet(root: str, episode_count: str) -> None:
    """Print the 5-way 1-shot accuracy on class directories of 20 images. Like ours, it embeds each image once."""
    import torch

    backbone = _build_backbone()
    class_directories = sorted(Path(root).iterdir())
    features = torch.stack([backbone(_read_images(sorted(directory.iterdir()))) for directory in class_directories])
    class_indices = torch.rand(int(episode_count), len(class_directories)).topk(5).indices
    item_indices = torch.rand(int(episode_count), 5, 20).topk(6).indices
    x = features[class_indices[..., None], item_indices]
    predictions = torch.cdist(x[:, :, 1:].flatten(1, 2), x[:, :, 0]).argmin(-1)
    print((predictions == torch.arange(25) // 5).float().mean())


def predict_images(support_root: str, query_root: str) -> None:
    import torch

    backbone = _build_backbone()
    class_directories = sorted(Path(support_root).iterdir())
    prototypes = torch.stack([backbone(_read_images(sorted(path.iterdir()))).mean(0) for path in class_directories])
    query_paths = sorted(Path(query_root).rglob("*.png"))
    for start in range(0, len(query_paths), 256):
        batch_paths = query_paths[start : start + 256]
        class_indices = torch.cdist(backbone(_read_images(batch_paths)), prototypes).argmin(1)
        for path, class_index in zip(batch_paths, class_indices, strict=True):
            print(path, class_directories[class_index].name)


def predict_rows(support_path: str, query_path: str) -> None:
    import pandas as pd
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    support = pd.read_csv(support_path)
    model = make_pipeline(StandardScaler(), Ridge(10)).fit(support.drop(columns="y"), support["y"])
    pd.DataFrame({"y": model.predict(pd.read_csv(query_path).drop(columns="y"))}).to_csv(sys.stdout)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
