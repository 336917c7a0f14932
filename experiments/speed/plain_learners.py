"""The peers of workloads K: each kind of learner in plain PyTorch, batched over tasks.

Each maps `support_x`, `support_y` and `query_x`, all `task item ...`, to logits or values. `ways` is 0 for regression.
"""

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

Weights = dict[str, Tensor]


def compute_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    if targets.is_floating_point():
        return functional.mse_loss(outputs, targets)
    return functional.cross_entropy(outputs.flatten(0, -2), targets.flatten())


def _build_mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(256, 128), nn.SiLU(), nn.Linear(128, 128), nn.SiLU(), nn.Linear(128, 128))


class FeatureLearner(nn.Module):
    """Base class for learners that embed all items in one batch, and then predict from the features."""

    def __init__(self, backbone: nn.Module, feature_count: int, ways: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.ways = ways
        self.output_count = ways or 1

    def forward(self, support_x: Tensor, support_y: Tensor, query_x: Tensor) -> Tensor:
        task_count, support_count = support_x.shape[:2]
        features = self.backbone(torch.cat([support_x, query_x], 1).flatten(0, 1)).unflatten(0, (task_count, -1))
        targets = functional.one_hot(support_y, self.ways).float() if self.ways else support_y
        return self.predict(features[:, :support_count], targets, features[:, support_count:])

    def predict(self, support: Tensor, targets: Tensor, queries: Tensor) -> Tensor:
        """Return the outputs for the query features. `targets` are one-hot for classification."""
        raise NotImplementedError


class ProtoNet(FeatureLearner):
    def predict(self, support: Tensor, targets: Tensor, queries: Tensor) -> Tensor:
        prototypes = targets.mT @ support / targets.sum(1)[..., None]
        return -torch.cdist(queries, prototypes).square()


class Ridge(FeatureLearner):
    def __init__(self, backbone: nn.Module, feature_count: int, ways: int) -> None:
        super().__init__(backbone, feature_count, ways)
        self.log_penalty = nn.Parameter(torch.zeros(()))

    def predict(self, support: Tensor, targets: Tensor, queries: Tensor) -> Tensor:
        gram = support @ support.mT + self.log_penalty.exp() * torch.eye(support.shape[1])
        return queries @ (support.mT @ torch.linalg.solve(gram, targets))


class CNP(FeatureLearner):
    def __init__(self, backbone: nn.Module, feature_count: int, ways: int) -> None:
        super().__init__(backbone, feature_count, ways)
        self.input_projection = nn.Sequential(nn.Linear(feature_count, 128), nn.LayerNorm(128))
        self.target_projection = nn.Linear(self.output_count, 128)
        self.encoder = _build_mlp()
        self.decoder = _build_mlp()
        self.head = nn.Linear(128, self.output_count)

    def encode_support(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Return the context vector of each task, `task 1 feature`."""
        return self.encoder(torch.cat([inputs, targets], -1)).mean(1, keepdim=True)

    def predict(self, support: Tensor, targets: Tensor, queries: Tensor) -> Tensor:
        context = self.encode_support(self.input_projection(support), self.target_projection(targets))
        queries = self.input_projection(queries)
        return self.head(self.decoder(torch.cat([context.expand_as(queries), queries], -1)))


class Recurrent(CNP):
    def __init__(self, backbone: nn.Module, feature_count: int, ways: int) -> None:
        super().__init__(backbone, feature_count, ways)
        self.encoder = nn.GRU(128, 128, batch_first=True)
        self.decoder = nn.Sequential(nn.Linear(256, 128), nn.GELU(), nn.Linear(128, 128))

    def encode_support(self, inputs: Tensor, targets: Tensor) -> Tensor:
        states, _ = self.encoder(inputs * targets)
        return states[:, -1:]


class Transformer(FeatureLearner):
    """Four layers of width 64, in which every token attends only to the support."""

    def __init__(self, backbone: nn.Module, feature_count: int, ways: int) -> None:
        super().__init__(backbone, feature_count, ways)
        self.projection = nn.Linear(feature_count + self.output_count, 64)
        self.head = nn.Linear(64, self.output_count)
        layer = nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)

    def predict(self, support: Tensor, targets: Tensor, queries: Tensor) -> Tensor:
        support_count = support.shape[1]
        tokens = torch.cat([torch.cat([support, targets], -1), functional.pad(queries, (0, self.output_count))], 1)
        token_count = tokens.shape[1]
        blocked_keys = (torch.arange(token_count) >= support_count).expand(token_count, -1)
        return self.head(self.encoder(self.projection(tokens), blocked_keys)[:, support_count:])


class MAML(nn.Module):
    """Second-order MAML, over all tasks with `vmap` or in a Python loop."""

    def __init__(
        self, backbone: nn.Module, feature_count: int, ways: int, inner_steps: int = 1, use_vmap: bool = True
    ) -> None:
        super().__init__()
        self.network = nn.Sequential(backbone, nn.Linear(feature_count, ways or 1))
        self.inner_steps = inner_steps
        self.use_vmap = use_vmap

    def _compute_gradients(self, weights: Weights, x: Tensor, y: Tensor) -> Weights:
        def compute_support_loss(weights: Weights) -> Tensor:
            return compute_loss(functional_call(self.network, weights, (x,)), y)

        if self.use_vmap:
            return grad(compute_support_loss)(weights)
        with torch.enable_grad():
            if not self.training:
                weights = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
            loss = compute_support_loss(weights)
            gradients = torch.autograd.grad(loss, list(weights.values()), create_graph=self.training)
        return dict(zip(weights, gradients, strict=True))

    def _predict_task(self, support_x: Tensor, support_y: Tensor, query_x: Tensor) -> Tensor:
        weights = dict(self.network.named_parameters())
        for _ in range(self.inner_steps):
            gradients = self._compute_gradients(weights, support_x, support_y)
            weights = {name: weight - 0.001 * gradients[name] for name, weight in weights.items()}
        return functional_call(self.network, weights, (query_x,))

    def forward(self, support_x: Tensor, support_y: Tensor, query_x: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.MATH):  # The fused kernel has no second derivative.
            if self.use_vmap:
                return vmap(self._predict_task)(support_x, support_y, query_x)
            return torch.stack(list(map(self._predict_task, support_x, support_y, query_x, strict=True)))
