"""`debug_dump`."""

from __future__ import annotations

import shutil
import subprocess
from pathlib import Path

import pytest

import unigraph as ug
from unigraph.backend import Backend
from unigraph.testing.base import BackendTests
from unigraph.testing.portable import reverse
from unigraph.testing.programs import (
    affine,
    captured,
    device_of,
    full,
    increment,
)


def _program() -> ug.CUDAGraph:
    x = full(0, 1000)
    with ug.graph(ug.CUDAGraph()) as graph:
        y = affine(ug.zeros(like=x), x, n=1000)
        reverse((1,), (32, 1), y, 1000, shared_bytes=4000)
        ug.copy(x, y)
    return graph


class DumpTests(BackendTests):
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
