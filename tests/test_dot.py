import html
import shutil
import subprocess

import pytest

from unigraph.backend import Node, Topology
from unigraph.inspection import to_dot, write_whole


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("_Z7reverseIfEvPT_i", "void reverse<float>(float*, int)"),
        ("_Znot_mangled", "_Znot_mangled"),
        ('a"]; evil [label="', 'a"]; evil [label="'),
        ("back\\N\\", "back\\N\\"),
        ("&lt;é>{|}", "&lt;é>{|}"),
        ("x" * 50_000, "x" * 72),
    ],
    ids=range(6),
)
def test_names_stay_text(name, shown):
    dot = to_dot([Topology([Node("kernel", name)], [])])
    svg = subprocess.check_output(["dot", "-Tsvg"], input=dot, text=True)
    assert svg.count('class="node"') == 1
    assert f">{shown}</text>" in html.unescape(svg)


def test_a_failed_dump_leaves_the_older_file(tmp_path):
    path = write_whole(tmp_path / "graph.dot", "old")
    with pytest.raises(TypeError):
        write_whole(path, None)
    with pytest.raises(ValueError, match="folder"):
        write_whole(tmp_path, "new")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]
