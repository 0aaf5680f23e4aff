"""Descriptions, dumps, profiles and `explain`."""

from __future__ import annotations

import linecache
import shutil
import subprocess
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import Any

import pytest

import unigraph as ug
from unigraph.backend import Backend
from unigraph.testing.base import BackendTests
from unigraph.testing.portable import reverse
from unigraph.testing.programs import (
    affine,
    affine_kernel,
    captured,
    device_of,
    full,
    increment,
    slow_count,
    value_of,
)


def _program() -> ug.CUDAGraph:
    x = full(0, 1000)
    with ug.graph(ug.CUDAGraph()) as graph:
        y = affine(ug.zeros(like=x), x, n=1000)
        reverse((1,), (32, 1), y, 1000, shared_bytes=4000)
        ug.copy(x, y)
    return graph


class DumpTests(BackendTests):
    def test_a_description_is_the_same_on_every_backend(self, backend: Backend) -> None:
        description = _program().describe()
        template = (
            "reverse<float>" if device_of(backend).is_host else "void reverse<float>(float*, int)"
        )
        assert [astuple(node)[:8] for node in description.nodes] == [
            ("memset", "", None, None, None, 4000, 0, None),
            ("kernel", "affine", (4, 1, 1), (256, 1, 1), 0, None, 0, None),
            ("kernel", template, (1, 1, 1), (32, 1, 1), 4000, None, 0, None),
            ("memcpy", "device to device", None, None, None, 4000, 0, None),
        ]
        assert description.edges == ((0, 1), (1, 2), (2, 3))
        calls = ("ug.zeros(", "affine_kernel(", "reverse(", "ug.copy(")
        for node, call in zip(description.nodes, calls, strict=True):
            assert call in linecache.getline(node.file or "", node.line or 0)

    def test_a_description_outlives_its_graph_and_its_file_equals_it(self, tmp_path: Path) -> None:
        x, graph = full(0), _program()
        first, path = ug.describe(graph), graph.debug_dump(tmp_path / "graph.json")
        graph.reset()
        assert len(captured(lambda: increment(x)).describe().nodes) == 1
        assert first == ug.describe(path) == _program().describe()

    def test_segments_and_breaks_are_described(self) -> None:
        x, pause = full(0), ug.eager(lambda: None)
        fast = ug.graphed(lambda x: (increment(x), pause(), pause(), increment(x))[0])
        with pytest.raises(ug.GraphStateError, match="no graph"):
            ug.describe(fast)
        fast(x), fast(x)
        description = ug.describe(fast)
        found = [(node.kind, node.segment) for node in description.nodes]
        assert found == [("kernel", 0), ("eager", 0), ("eager", 1), ("kernel", 2)]
        assert description.edges == ((0, 1), (1, 2), (2, 3)) and fast.stats().replays == 1

    @pytest.mark.parametrize("has_break", [False, True])
    def test_a_profile_replays_and_leaves_the_graph_as_it_was(self, has_break: bool) -> None:
        one, other = full(0, 1), full(0, 1)

        def work() -> None:
            slow_count(one, 2), slow_count(one, 2), slow_count(other, 2)  # type: ignore[func-returns-value]
            if has_break:
                ug.eager(slow_count)(other, 0)

        graph = captured(work)
        before, profile = graph.describe(), graph.profile(replays=3)
        graph.replay()
        assert value_of(one) == 2 * (4 + has_break) and graph.describe() == before
        times = [node.time_us or 0 for node in profile.nodes]
        assert min(times) > 0 and profile.total_us == pytest.approx(sum(times))
        assert profile.critical_path == tuple(range(3 + has_break))
        ideal = max(times[0] + times[1], times[2]) + sum(times[3:])
        assert profile.parallel_gain == pytest.approx(sum(times) / ideal)
        assert "3 replays" in str(profile)

    def test_a_variable_dumps_every_capture(self, tmp_path: Path, monkeypatch: Any) -> None:
        monkeypatch.setenv("UNIGRAPH_DUMP", str(tmp_path / "dumps"))
        x, fast = full(0), ug.graphed(increment)
        fast(x), fast(x), _program()
        saved = sorted((tmp_path / "dumps").glob("*.json"))
        assert [len(ug.describe(path).nodes) for path in saved] == [1, 4]
        assert "increment" in saved[0].name and saved[0].with_suffix(".html").exists()
        monkeypatch.setenv("UNIGRAPH_DUMP", str(saved[0]))
        with pytest.warns(ug.UnigraphWarning, match="UNIGRAPH_DUMP"):
            _program().replay()

    def test_the_drivers_own_dump(self, backend: Backend, tmp_path: Path) -> None:
        dump = partial(_program().debug_dump, tmp_path / "graph.dot", verbose=True)
        if backend.capabilities.raw_graphs:
            assert "_Z7reverseIfEvPT_i" in dump().read_text()
        else:
            with pytest.raises(ug.UnsupportedError):
                dump()

    def test_explain_finds_each_fault_and_leaves_no_trace(self, backend: Backend) -> None:
        x, y, total = full(1), full(2), full(0)
        log: list[float] = [-1]

        def faulty(x: Any, y: Any, scale: float) -> None:
            log.insert(0, value_of(increment(total)))
            affine(x, full(3), scale)
            affine_kernel(1, 256, total, y, 1, 0, 256, stream=0)

        report = ug.explain(faulty, x, y, scale=0.5)
        reasons = ("on the host", "uploaded", "default stream", "log grew")
        assert len(report.blockers) == len(reasons), report
        for found, reason in zip(report.blockers, reasons, strict=True):
            assert reason in found.reason and found.file and found.line and found.remedy
        assert (list(report.writes), report.frozen["scale"]) == (["x"], 0.5)
        assert (log, value_of(x), value_of(total)) == ([-1], 1, 0)
        assert not ug.explain(increment, x).blockers and value_of(x) == 1

    def test_a_dump_shows_nodes_sizes_and_edges(self, backend: Backend, tmp_path: Path) -> None:
        path = _program().debug_dump(str(tmp_path / "new" / "folder" / "graph.dot"))
        assert [each for each in tmp_path.rglob("*") if each.is_file()] == [path]
        template = "void reverse<float>(float*, int)"
        expected = [
            r"memset\n4000 bytes",
            r"affine\ngrid (4, 1, 1), block (256, 1, 1)",
            "reverse<float>" if device_of(backend).is_host else template,
            "4000 shared bytes",
            r"memcpy device to device\n4000 bytes",
            *("n0 -> n1", "n1 -> n2", "n2 -> n3"),
        ]
        assert [text for text in expected if text not in path.read_text()] == []

    def test_dumps_repeat_and_are_independent(self, tmp_path: Path) -> None:
        x, graph = full(0), _program()
        first = graph.debug_dump(tmp_path / "a.dot").read_text()
        assert captured(lambda: increment(x)).debug_dump(tmp_path / "a.dot").read_text() != first
        graph.enable_debug_mode()
        graph.replay()
        assert graph.debug_dump(tmp_path / "a.dot").read_text() == first

    @pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
    def test_a_dump_renders(self, tmp_path: Path) -> None:
        path = _program().debug_dump(tmp_path / "graph.dot")
        assert "reverse&lt;float&gt;" in subprocess.check_output(["dot", "-Tsvg", path], text=True)
