"""The attribution of an episode's score to its labels."""

import math

import pytest
import torch

import tasksuite as ts
from tasksuite.predictions import Categorical
from tasksuite.protocol.metrics import ACCURACY, NLL
from tasksuite.protocol.runner import Transcript
from tasksuite.scoring.label_scores import compute_label_scores


def create_transcript(probabilities):
    """Query `j` has label `j`."""
    labels = torch.arange(3)[None]
    inputs = torch.zeros(1, 3, 1)
    episode = ts.Round.labelled(inputs, labels, inputs, labels, ways=3)
    return Transcript([episode], [Categorical(torch.tensor([probabilities]).log())])


def test_error_is_attributed_to_competing_label_only_if_removing_it_corrects_the_answer():
    transcript = create_transcript([[0.3, 0.6, 0.1], [0.1, 0.8, 0.1], [0.6, 0.3, 0.1]])
    assert compute_label_scores(ACCURACY, transcript)[0].tolist() == pytest.approx([-1 / 3] * 3)


def test_competing_label_is_attributed_the_change_in_renormalized_nll():
    transcript = create_transcript([[0.5, 0.5, 0], [0, 1, 0], [0, 0, 1]])
    assert compute_label_scores(NLL, transcript)[0].tolist() == pytest.approx([math.log(2) / 3, math.log(2) / 3, 0])
