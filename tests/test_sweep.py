"""Runs sweep.py on the operators that have needed care, and on a few of every other kind."""

import json

import pytest

from processes import TESTS, output

pytest.importorskip("torch")
pytest.importorskip("expecttest")  # PyTorch's samples import it

NAMES = [
    *("prod", "cumprod", "masked_fill", "matmul", "max", "gradient", "scatter_reduce"),
    *("linalg.eigvalsh", "linalg.svdvals", "linalg.det", "linalg.householder_product"),
    *("nn.functional.linear", "nn.functional.cross_entropy", "nn.functional.layer_norm"),
    "nn.functional.scaled_dot_product_attention",
]


@pytest.mark.parametrize("name", ["cpu", "torch"])
def test_operators_have_eagers_bits(choose, name):
    choose(name)
    printed = output(TESTS / "sweep.py", *NAMES, "--backend", name, "--samples", 1)
    counts = json.loads(printed.splitlines()[-1])
    assert counts["replayed"] > 4 * counts.get("eager", 0) and "wrong" not in counts
