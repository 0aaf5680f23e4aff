"""Whole programs under fusion: what has to be stored, and what may stand between operators."""

import pytest
import torch.nn.functional as F

from fused import as_eager_when_fused


@pytest.mark.parametrize(
    ("count", "step"),
    [
        (40, lambda x: x.t().reshape(4, 6) + 1),
        (250, lambda x: x.roll(1, 1)),
        (250, lambda x: F.pad(x, (1, -1))),
    ],
    ids=["shuffles", "rolls", "pads"],
)
def test_a_long_chain_of_rearrangements_is_cut(rand, count, step):
    def chain(x):
        for _ in range(count):
            x = step(x)
        return [x]

    assert as_eager_when_fused(chain, rand(4, 6)).stats().fused
