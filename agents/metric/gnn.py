"""Few-shot learning with graph neural networks (Garcia and Bruna 2018)."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tasksuite.agents.few_shot import FewShot
from tasksuite.agents.metric.distances import (
    LearnedDistanceOptions,
    compute_paired_distances,
    fill_empty_ways,
    map_pairs,
)
from tasksuite.options import Count
from tasksuite.predictions import Categorical
from tasksuite.protocol import Evidence, Query, Spec


class Nodes(NamedTuple):
    features: Tensor  # task node feature
    labels: Tensor  # task node way; a distribution over the ways


class SupportGraph(NamedTuple):
    layer_inputs: list[Nodes]  # the support nodes as each layer receives them, ending with the output layer
    mask: Tensor  # task item


class GraphLayer(nn.Module):
    """Learns an adjacency matrix from the support to some nodes, and passes features and labels along it."""

    def __init__(self, feature_count: int, options: GNN.Options) -> None:
        super().__init__()
        width = options.width
        self.distance = options.distance
        self.edge_network = nn.Sequential(nn.Linear(feature_count, width), nn.LeakyReLU(), nn.Linear(width, 1))
        self.node_network = nn.Sequential(
            nn.Linear(2 * feature_count, width), nn.LeakyReLU(), nn.Linear(width, feature_count)
        )
        self.distance_weight = nn.Parameter(torch.tensor(1.0))
        self.label_agreement_weight = nn.Parameter(torch.tensor(0.0))
        self.label_retention_logit = nn.Parameter(torch.tensor(2.0))

    def compute_edge_logits(self, target_features: Tensor, source_features: Tensor) -> Tensor:
        """Return one logit per pair of feature vectors. Both arguments have shape `... feature`, and broadcast."""
        difference = (target_features - source_features).abs()
        learned_logits = self.edge_network(difference)[..., 0]
        distances = compute_paired_distances(target_features, source_features, difference, self.distance)
        return learned_logits - self.distance_weight * distances

    def compute_adjacency(self, nodes: Nodes, support: Nodes, support_mask: Tensor) -> Tensor:
        """Return the edge weights, of shape `task node item`, normalised by a softmax over the valid support items."""
        feature_logits = map_pairs(self.compute_edge_logits, nodes.features, support.features)
        label_logits = self.label_agreement_weight * nodes.labels @ support.labels.mT
        return Categorical.among(feature_logits + label_logits, support_mask).logits.softmax(-1) * support_mask[:, None]

    def forward(self, nodes: Nodes, support: Nodes, support_mask: Tensor) -> Nodes:
        adjacency = self.compute_adjacency(nodes, support, support_mask)
        messages = adjacency @ support.features
        features = nodes.features + self.node_network(torch.cat([nodes.features, messages], -1))
        labels = (adjacency @ support.labels).lerp(nodes.labels, self.label_retention_logit.sigmoid())
        return Nodes(features, labels)


class GNN(FewShot):
    """Graph neural network that propagates features and labels from the support to a query (Garcia and Bruna 2018).

    The weight of an edge is a learned function of the absolute difference between the features of its nodes.

    Departures from the paper:

    - No edge leaves a query, so the support's graph is computed once and queries cannot inform each other.
    - The network is equivariant to the ways, so one model supports any number of them.
    - The edge network corrects a fixed `distance`.
    - A layer adds its output to the node features, whereas the paper concatenates them.
    """

    @dataclass(frozen=True)
    class Options(LearnedDistanceOptions):
        width: Count = 32
        """Number of hidden units of the edge and node networks."""
        layers: Count = 3
        """Number of graph layers, including the output layer."""

    pads = True

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec, options)
        self.layers = nn.ModuleList(GraphLayer(self.feature_count, options) for _ in range(options.layers - 1))
        self.output_layer = GraphLayer(self.feature_count, options)
        del self.output_layer.node_network, self.output_layer.label_retention_logit  # Only its adjacency is used.

    def adapt(self, support: Evidence) -> SupportGraph:
        nodes = Nodes(support.x, support.one_hot())
        layer_inputs = [nodes]
        for layer in self.layers:
            nodes = layer(nodes, nodes, support.mask)
            layer_inputs.append(nodes)
        return SupportGraph(layer_inputs, support.mask)

    def answer(self, adapted: SupportGraph, query: Query) -> Categorical:
        *hidden_supports, final_support = adapted.layer_inputs
        uniform_labels = (query.ways / query.ways.sum(1, keepdim=True)).to(query.x.dtype)
        nodes = Nodes(query.x, uniform_labels[:, None].expand(-1, query.x.shape[1], -1))
        for layer, support in zip(self.layers, hidden_supports, strict=True):
            nodes = layer(nodes, support, adapted.mask)
        adjacency = self.output_layer.compute_adjacency(nodes, final_support, adapted.mask)
        logits = (adjacency @ final_support.labels + 1e-12).log()
        return Categorical.among(fill_empty_ways(logits, final_support.labels.sum(1) > 0), query.ways)
