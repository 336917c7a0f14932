"""The values in answers, and their CSV file."""

import numpy as np
import pandas as pd
import pytest
import torch

import tasksuite as ts
from tasksuite.predictions import Mixture


def test_spread_of_mixture_is_standard_deviation_of_its_samples():
    mixture = Mixture(torch.tensor([[[0.0, 1.0]]]), torch.tensor([[[[-2.0], [3.0]]]]), torch.tensor([[[[1.0], [0.5]]]]))
    repeated_mixture = Mixture(*(parameter.expand(1, 50_000, *parameter.shape[2:]) for parameter in mixture))
    samples = repeated_mixture.sample(ts.Stream.of("a", torch.arange(50_000)[None]))
    assert samples.std() == pytest.approx(mixture.spread().item(), rel=0.02)


def test_csv_escapes_formulas_but_not_negative_numbers(tmp_path):
    inputs = np.arange(3.0)[:, None]
    ts.predict("nearest", (inputs, ["-1", "-0.5", "-1+A1"]), inputs).save(tmp_path / "answers.csv")
    assert pd.read_csv(tmp_path / "answers.csv", dtype=str).prediction.tolist() == ["-1", "-0.5", "'-1+A1"]
