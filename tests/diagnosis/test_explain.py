"""`explain`, on PyTorch's tensors."""

import linecache
import random

import numpy as np
import pytest

import unigraph as ug
from processes import NO_GPU, output

torch = pytest.importorskip("torch")


def lines_of(findings):
    return [linecache.getline(each.file, each.line).strip() for each in findings]


class Faulty(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.calls, self.last, self.limit = torch.nn.BatchNorm1d(3), 0, None, 0.5

    def forward(self, x, cache, scale=2):
        h = self.norm(x) * scale
        cache[0] = h[0]
        if h.max() > self.limit:
            h = h + 1
        picked = h[h > 0]
        sizes = h.sum(0).tolist()
        h = h + torch.tensor([1.0, 2.0, 3.0], device=x.device)
        top = ug.to_numpy(cache).max()
        self.calls += 1
        self.last = h
        return h * random.random(), picked, sizes, top


def test_every_blocker_and_cost_in_one_pass(torch_device):
    model = Faulty().to(torch_device)
    x, cache = torch.randn(4, 3, device=torch_device), torch.zeros(2, 3, device=torch_device)
    seeds = random.getstate()
    report = ug.explain(model, x, cache=cache, scale=3)
    assert [line.split()[0] for line in lines_of(report.blockers)] == ["top", "return"]
    assert [line.split()[0] for line in lines_of(report.costs)] == ["if", "picked", "sizes"]
    assert all(each.reason and each.remedy for each in (*report.blockers, *report.costs))
    assert {name: lines_of(each) for name, each in report.writes.items()} == {
        "cache": ["cache[0] = h[0]"]
    }
    assert (report.frozen["scale"], report.frozen["Faulty.limit"]) == (3, 0.5)
    assert (model.calls, model.last, model.norm.num_batches_tracked.item()) == (0, None, 0)
    assert not (cache.any() or model.norm.running_mean.any()) and random.getstate() == seeds
    assert "2 blockers" in str(report) and "cache[0]" not in str(report).partition("writes")[0]
    assert "if h.max() &gt; self.limit" in report._repr_html_()


def test_set_up_and_eager_breaks_are_no_blockers(torch_device):
    table, peak = {}, ug.eager(lambda x: x / x.max().item() * random.random())

    def function(x):
        if not table:
            table["bias"] = torch.tensor([1.0, 2.0], device=x.device)
        return peak(x + table["bias"]).sin()

    fast = ug.graphed(function)
    report = ug.explain(fast, torch.ones(2, device=torch_device))
    assert str(report).startswith("function can be graphed.\n\nAt a price:")
    assert [each.reason for each in report.costs] == ["each replay calls <lambda> eagerly"]
    assert not (report.blockers or table or fast.stats().calls)


def test_arguments_and_devices(torch_device):
    def function(x, table, other):
        return x.to("meta"), ug.to_numpy(x)

    unplain = np.ones(2, object), np.ma.ones(3)
    report = ug.explain(function, torch.ones(1, device=torch_device), *unplain)
    reasons = ("table is a host array", "other is a host array", "several devices", "on the host")
    assert all(text in each.reason for text, each in zip(reasons, report.blockers, strict=True))


def test_what_only_a_capture_shows(torch_device):
    (found,) = ug.explain(lambda x: lambda: x, torch.ones(1, device=torch_device)).blockers
    assert "result is a function" in found.reason and found.file == __file__


def test_a_training_step_is_undone(torch_device):
    model = torch.nn.Linear(2, 2).to(torch_device)
    optimizer, before = torch.optim.Adam(model.parameters()), model.weight.tolist()
    step = lambda x: model(x).sum().backward() or optimizer.step()  # noqa: E731
    report = ug.explain(step, torch.ones(2, device=torch_device))
    assert "capturable=True" in str(report)
    assert model.weight.tolist() == before and model.weight.grad is None and not optimizer.state


def test_an_exception_passes_through(torch_device):
    x = torch.zeros(2, device=torch_device)
    with pytest.raises(KeyError):
        ug.explain(lambda x: {}[x.add_(1).shape], x)
    assert not x.any()


def test_a_raw_launch_on_the_default_stream(choose):
    choose("torch")
    cupy = pytest.importorskip("cupy")
    kernel = cupy.RawKernel('extern "C" __global__ void one(float* x) { *x = 1; }', "one")

    def function(x):
        y = x * x.sum().item()
        kernel((1,), (1,), (y.data_ptr(),), stream=cupy.cuda.Stream.null)
        return y + 1

    report = ug.explain(function, torch.ones(2, device="cuda"))
    assert [line[:6] for line in lines_of(report.costs + report.blockers)] == ["y = x ", "kernel"]
    assert "default stream" in report.blockers[0].reason


def test_it_needs_no_gpu_and_no_setting(tmp_path):
    code = "import torch, unigraph as ug; print(ug.explain(lambda x: x.nonzero(), torch.ones(2)))"
    said = output("-W", "error::UserWarning", "-c", code, cwd=tmp_path, **NO_GPU)
    assert "can be graphed." in said and "waits for the device, for aten::nonzero" in said


@pytest.mark.parametrize("fault", ["accumulates", "rebinds", "reshapes", "host array"])
def test_what_is_undone_besides_contents(torch_device, fault):
    weight = torch.nn.Parameter(torch.ones(2, device=torch_device))
    weight.grad, x, host = torch.ones_like(weight), torch.ones_like(weight), np.zeros(2)
    function = {
        "accumulates": lambda x, _: (weight * x).sum().backward(),
        "rebinds": lambda x, _: setattr(weight, "data", weight.data - weight.grad),
        "reshapes": lambda x, _: x.unsqueeze_(0) * 2,
        "host array": lambda x, host: host.__iadd__(1),
    }[fault]
    report = ug.explain(function, x, host if fault == "host array" else None)
    assert weight.tolist() == weight.grad.tolist() == x.tolist() == [1, 1] and not host.any()
    assert bool(report.blockers) == (fault != "accumulates"), report


def test_a_read_that_a_capture_skips_is_no_blocker(torch_device):
    def function(x):
        assert ug.is_current_stream_capturing() or x.isfinite().all()
        return x + 1

    report = ug.explain(function, torch.ones(2, device=torch_device))
    assert not (report.blockers or report.costs)


def loops_while(x):
    while x.sum() > 1:
        x = x / 2
    return x


def breaks_out(x):
    for _ in range(9):
        x = x / 2
        total = x.sum().item()
        if total <= 1:
            break
    return x


def only_branches(x):
    for _ in range(2):
        x = x / 2 if x.sum() > 1 else x
    return x


@pytest.mark.parametrize("function", [loops_while, breaks_out, only_branches])
def test_a_loop_on_a_device_value_is_pointed_to_while_loop(torch_device, function):
    (cost,) = ug.explain(function, pytest.importorskip("torch").ones(4, device=torch_device)).costs
    assert ("ug.while_loop" in cost.remedy) == (function is not only_branches)
