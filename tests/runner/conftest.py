import functools
import graphlib
import itertools
import os
import re

import pytest

from unigraph.capture.program import Program
from unigraph.runner import api
from unigraph.runner.passes import optimize
from unigraph.runner.replay import native
from unigraph_cpu.graph import HostExecutable, HostGraph

torch = pytest.importorskip("torch")


def in_another_order(graph):
    """Runs the latest node that is ready, so that a missing edge gives a wrong result."""
    nodes, edges = graph.topology()
    # A GPU fixes each draw's place in the sequence at the capture; the host, as it runs.
    draws = [at for at, node in enumerate(nodes) if re.search("rand|bernoulli|normal", node.name)]
    sorter = graphlib.TopologicalSorter(dict.fromkeys(range(len(nodes)), ()))
    for earlier, later in (*edges, *itertools.pairwise(draws)):
        sorter.add(later, earlier)
    sorter.prepare()
    ready, order = [], []
    while sorter.is_active():
        ready = sorted([*ready, *sorter.get_ready()])
        order.append(ready.pop())
        sorter.done(order[-1])
    return HostExecutable(graph._device, tuple(graph._work[at] for at in order))


def pytest_generate_tests(metafunc):
    """Both launchers, and optimizing passes that always win, for each test that reaches those.

    With UNIGRAPH_TEST_QUICK set, each test runs on the first of its paths alone.
    """
    chosen = metafunc.definition.get_closest_marker("paths")
    paths = chosen.args if chosen else ("native", "python", "parallel")
    if os.environ.get("UNIGRAPH_TEST_QUICK"):
        paths = paths[:1]
    metafunc.parametrize("path", paths, indirect=True)


@pytest.fixture(autouse=True)
def path(request, monkeypatch):
    monkeypatch.setenv("UNIGRAPH_NATIVE", "0" if request.param == "python" else "1")
    if request.param != "python" and not native.load()[0]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("The native launcher was not built.")
    if request.param == "parallel":
        request.getfixturevalue("passes_must_work")
        time_ratio = optimize.time_ratio

        def always_faster(*given):
            assert time_ratio(*given) is not None, "a pass gave other bits"
            return 0.5

        monkeypatch.setattr(api, "Options", functools.partial(api.Options, optimize=True))
        monkeypatch.setattr(optimize, "time_ratio", always_faster)
        monkeypatch.setattr(optimize, "_ROUNDS", 1)
        monkeypatch.setattr(HostGraph, "instantiate", in_another_order)
    return request.param


@pytest.fixture
def opaque(monkeypatch):
    """Makes every graph count as one with kernels that unigraph cannot see into."""
    always = staticmethod(functools.partial(bool, True))  # a lambda would count as the user's code
    monkeypatch.setattr(Program, "has_untraced_nodes", always)


@pytest.fixture
def gpu(choose):
    choose("torch")
    with torch.no_grad():
        yield torch.device("cuda")
