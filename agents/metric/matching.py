"""Matching networks (Vinyals et al. 2016)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tasksuite.agents.few_shot import FewShot
from tasksuite.agents.metric.distances import (
    Distance,
    DistanceOptions,
    compute_max_per_way,
    compute_similarities,
    fill_empty_ways,
)
from tasksuite.options import Natural
from tasksuite.predictions import Categorical
from tasksuite.protocol import Evidence, Query, Spec


def _run_masked_lstm(lstm_cell: nn.Module, x: Tensor, mask: Tensor) -> Tensor:
    """Return the hidden state after each item, of shape `task item feature`. Padding leaves the state unchanged."""
    hidden = cell = x.new_zeros(len(x), x.shape[-1])
    outputs = [x[:, :0]]
    for item, is_valid in zip(x.unbind(1), mask[..., None].unbind(1), strict=True):
        next_hidden, next_cell = lstm_cell(item, (hidden, cell))
        hidden = torch.where(is_valid, next_hidden, hidden)
        cell = torch.where(is_valid, next_cell, cell)
        outputs.append(hidden[:, None])
    return torch.cat(outputs, 1)


class MatchingNetwork(FewShot):
    """Matching network: a class's probability is the query's total attention to its examples (Vinyals et al. 2016).

    With `readings`, it uses the paper's full context embeddings: a bidirectional LSTM embeds the support, and an LSTM
    with attention over the support refines each query.

    Departures from the paper:

    - Cosine similarities are multiplied by 16.
    - The query's LSTM receives the attention readout with its input, instead of with its hidden state.
    """

    @dataclass(frozen=True)
    class Options(DistanceOptions):
        distance: Distance = "cosine"
        readings: Natural = 0
        """Number of attention steps of the full context embeddings, the paper's K. 0 disables them."""

    pads = True
    options: Options

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec, options)
        size = self.feature_count
        self.support_lstms = nn.ModuleList()
        self.query_lstm: nn.LSTMCell | None = None
        if options.readings:
            self.support_lstms.extend([nn.LSTMCell(size, size), nn.LSTMCell(size, size)])
            self.query_lstm = nn.LSTMCell(2 * size, size)

    def adapt(self, support: Evidence) -> Evidence:
        if not self.support_lstms:
            return support
        forward_lstm, backward_lstm = self.support_lstms
        x = support.x + _run_masked_lstm(forward_lstm, support.x, support.mask)
        x = x + _run_masked_lstm(backward_lstm, support.x.flip(1), support.mask.flip(1)).flip(1)
        return support._replace(x=x)

    def _refine_queries(self, x: Tensor, support: Evidence) -> Tensor:
        """Return the full context embedding of each query, of shape `task query feature`."""
        if self.query_lstm is None:
            return x
        hidden = torch.zeros_like(x)
        readout = torch.zeros_like(x)
        cell = torch.zeros_like(x).flatten(0, 1)
        for _ in range(self.options.readings):
            lstm_input = torch.cat([x, readout], -1).flatten(0, 1)
            lstm_output, cell = self.query_lstm(lstm_input, (hidden.flatten(0, 1), cell))
            hidden = x + lstm_output.view_as(x)
            attention = Categorical.among(hidden @ support.x.mT, support.mask).logits.softmax(-1)
            readout = (attention * support.mask[:, None]) @ support.x
        return hidden

    def answer(self, adapted: Evidence, query: Query) -> Categorical:
        support = adapted
        similarities = compute_similarities(self._refine_queries(query.x, support), support.x, self.options.distance)
        # A log-sum-exp per class, shifted by the class's own maximum so that a distant class does not underflow.
        class_maxima = compute_max_per_way(similarities.detach(), support.y, support.mask, query.ways.shape[1])
        item_shifts = class_maxima.gather(-1, support.y[:, None].expand_as(similarities))
        shifted_similarities = torch.where(support.mask[:, None], similarities - item_shifts, 0)
        one_hot_labels = support.one_hot()
        logits = class_maxima + (shifted_similarities.exp() @ one_hot_labels).clamp(min=1e-20).log()
        return Categorical.among(fill_empty_ways(logits, one_hot_labels.sum(1) > 0), query.ways)
