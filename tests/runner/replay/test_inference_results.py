"""A result is an inference tensor if eager's is."""

import pytest
import torch

from twins import as_eager


@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.parametrize("shares_memory", [False, True])
def test_results_of_an_inner_inference_mode(rand, outside, shares_memory):
    def function(x):
        with torch.inference_mode():
            inside = x.sin()
        with torch.inference_mode(False):
            normal = x.cos()
        return inside, normal, x + 1, *((inside[1:], normal[1:]) if shares_memory else ())

    def program(wrap):
        fast = wrap(function)
        for x in [rand(4) for _ in range(5)]:
            with torch.inference_mode(outside):
                results = fast(x)
            yield results, [each.is_inference() for each in results]

    as_eager(program, replays=4)
