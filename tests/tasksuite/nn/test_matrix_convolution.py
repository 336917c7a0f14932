"""Convolutions as matrix products."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from tasksuite.nn.matrix_convolution import convolve_with_im2col, convolve_with_selection, convolve_with_winograd


@pytest.mark.slow
@pytest.mark.parametrize("convolve", [convolve_with_im2col, convolve_with_selection, convolve_with_winograd])
@given(height=st.integers(1, 16), width=st.integers(1, 16), channel_count=st.integers(1, 4))
def test_output_matches_torch(convolve, height, width, channel_count):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, channel_count, height, width, generator=generator)
    weight = torch.randn(5, channel_count, 3, 3, generator=generator)
    torch.testing.assert_close(convolve(x, weight), functional.conv2d(x, weight, padding=1), atol=3e-4, rtol=0)
