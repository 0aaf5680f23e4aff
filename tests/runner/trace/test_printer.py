"""The trace that `explain` gives."""

import re

import pytest
import torch

import unigraph as ug

pytestmark = pytest.mark.paths("native")


def lines_of(function, *args):
    return re.sub(r"  # test_printer.py:\d+", " #", ug.explain(function, *args).trace).splitlines()


def test_ops_are_named_by_arguments_and_state(rand):
    total = rand(8)

    def step(x):
        y = x.sin()
        total.add_(y)
        return {"y": y, "mean": y.mean()}

    assert lines_of(step, rand(8)) == [
        "inputs x",
        "%1: float32[8] = aten::sin(x) #",
        "total = aten::add_.Tensor(total, %1) #",
        "%2: float32[] = aten::mean(%1) #",
        "result['y'] = %1",
        "result['mean'] = %2",
    ]


def test_a_training_step_shows_its_read_its_check_its_break_and_its_gradient(rand):
    weight = rand(4).requires_grad_()
    optimizer = torch.optim.Adam([weight])

    def step(x):
        optimizer.zero_grad()
        if (loss := (weight * x).sum()).item() < 1e6:
            loss.backward()
            optimizer.step()

    with torch.enable_grad():
        step(rand(4))
        text = "\n".join(lines_of(step, rand(4)))
    pattern = r"host call item\(%2\).*check that .* is True.*eager call Adam.step.*grad = %"
    assert re.search(pattern, text, re.DOTALL), text


def test_a_call_with_no_graph_has_no_trace(rand):
    assert ug.explain(lambda x: x.to_sparse(), rand(4)).trace == ""
