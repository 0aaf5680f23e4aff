"""Descriptions in each format, and `unigraph show`."""

import html
import json
import shutil
import subprocess

import pytest
from viewer_graphs import NESTED, program

import unigraph as ug
from processes import output
from unigraph.cli import main
from unigraph.inspection import NodeInfo, Profile, saved
from unigraph.inspection.names import demangle, short_name

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
NAMES = ['a"]; evil [label="', "back\\N\\", "&lt;é>{|}名前", "</script><!--", "$title"]
DIAMOND = ug.Description(
    (
        NodeInfo("memset", nbytes=8, time_us=1),
        NodeInfo(
            "kernel", "slow é", (1, 2, 3), (4, 5, 6), 7, None, 0, "aten::x", "a.py", 3, time_us=9
        ),
        NodeInfo("graph", time_us=2),
        NodeInfo("empty", time_us=0),
        NodeInfo("kernel", "inner", parent=2, body=0),
    ),
    ((0, 1), (0, 2), (1, 3), (2, 3)),
    "A diamond",
    Profile(5, 5.0, 0),
)


def named(text):
    return ug.Description((NodeInfo("kernel", text, operator=text, file=text, line=1),), (), text)


@needs_graphviz
@pytest.mark.parametrize("name", [*NAMES, "x" * 50_000], ids=range(6))
def test_names_stay_text(name, tmp_path):
    svg = named(name).dump(tmp_path / "graph.SVG").read_text()
    assert svg.count('class="node"') == 1 and f">{name[:72]}</text>" in html.unescape(svg)
    assert ug.describe(named(name).dump(tmp_path / "graph.json")) == named(name)


@pytest.mark.parametrize(
    ("symbol", "short"),
    [
        ("_Z7reverseIfEvPT_i", "reverse"),
        ("_Znot_mangled", "_Znot_mangled"),
        ("aten.add.Tensor", "aten.add.Tensor"),
        ("void cutlass::Kernel2<cutlass_80_gemm>(cutlass_80_gemm::Params)", "cutlass_80_gemm"),
        (
            "void at::native::(anonymous namespace)::tiled<4, BinaryFunctor<MulFunctor<int> > >()",
            "MulFunctor (tiled)",
        ),
    ],
)
def test_short_names(symbol, short):
    assert short_name(demangle(symbol)) == short


def test_the_critical_path_and_the_gain():
    assert (DIAMOND.critical_path, DIAMOND.critical_path_us) == ((0, 1, 3), 10)
    assert (DIAMOND.total_us, DIAMOND.parallel_gain) == (12, 2)


@needs_graphviz
def test_pictures(tmp_path):
    assert DIAMOND.dump(tmp_path / "graph.png").read_bytes().startswith(b"\x89PNG")
    svg = DIAMOND.dump(tmp_path / "graph.svg").read_text()
    assert [svg.count(f'class="{kind}"') for kind in ("node", "edge", "cluster")] == [5, 4, 2]


@needs_graphviz
def test_dot_nests_blocks_and_stops_edges_at_their_borders(tmp_path):
    path = NESTED.dump(tmp_path / "graph.dot")
    done = subprocess.run(["dot", "-Tjson0", path], capture_output=True, check=True)
    drawn = json.loads(done.stdout)
    clusters = {each["name"]: each for each in drawn["objects"] if "bb" in each}
    (two,) = (each["_gvid"] for each in drawn["objects"] if each["label"] == "two")
    labels = [each["label"] for each in clusters.values() if two in each["nodes"]]
    assert list(filter(None, labels)) == ["while", "else", "case 2"] and not done.stderr
    edges = [each for each in drawn["edges"] if each.get("style") != "invis"]
    assert len(edges) == len(NESTED.edges)
    for edge in edges:
        heights = [float(point.split(",")[-1]) for point in edge["pos"].split()]
        if "lhead" in edge:
            assert min(heights) > float(clusters[edge["lhead"]]["bb"].split(",")[3]) - 1
        if "ltail" in edge:
            assert max(heights) < float(clusters[edge["ltail"]]["bb"].split(",")[1]) + 1


def test_the_summary_frames_each_body():
    inner = ("switch", [], [], ["two"])
    assert repr(program("a", "b", ("while", [("if", ["yes"], [inner])]), "c")).endswith("""
2 nodes: a, b
+- while  (conditional while, node 2)
|  +- if  (conditional if, node 3)
|  |  yes
|  +- else
|  |  +- case 0 to 1  (conditional switch, node 5)
|  |  |  empty
|  |  +- case 2
|  |  |  two
|  |  +-
|  +-
+-
c""")
    assert repr(program(*[("while", ["a"])] * 100)).endswith("and 260 more lines")


def test_blocks_are_saved_whole(tmp_path):
    assert ug.describe(NESTED.dump(tmp_path / "graph.json")) == NESTED


@pytest.mark.parametrize("fault", ["missing", "failing", "full disk"])
def test_a_failed_dump_leaves_the_older_file(tmp_path, monkeypatch, fault):
    (path := tmp_path / "out" / "graph.svg").parent.mkdir()
    path.write_text("old")
    monkeypatch.setenv("PATH", str(tmp_path))
    if fault != "missing":
        (tmp_path / "dot").write_text(f"#!/bin/sh\necho half; exit {int(fault == 'failing')}")
        (tmp_path / "dot").chmod(0o755)
        monkeypatch.setattr(type(path), "replace", lambda *_: open("/dev/full/x"))  # noqa: SIM115
    message = {"missing": "install graphviz", "failing": "status 1", "full disk": "full"}[fault]
    with pytest.raises((ug.UnigraphError, OSError), match=message):
        DIAMOND.dump(path)
    with pytest.raises(ValueError, match="folder"):
        DIAMOND.dump(path.parent)
    assert [each.read_text() for each in path.parent.iterdir()] == ["old"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_loads_the_same(tmp_path, encoding):
    document = json.loads(DIAMOND.dump(path := tmp_path / "graph.json").read_text())
    document["nodes"][0] |= {"comment": "mine", "grid": None}
    text = json.dumps(document, indent="\t", sort_keys=True, ensure_ascii=False)
    path.write_text(text, encoding=encoding, newline="\r\n")
    assert ug.describe(path) == DIAMOND and ug.describe(path).title == DIAMOND.title


def edited(**changes):
    return json.dumps(json.loads(saved.to_json(DIAMOND)) | changes)


BAD = {
    "cut short": saved.to_json(DIAMOND)[:-30],
    "not JSON": "digraph {}",
    "not a unigraph dump": "[]",
    "nested too deeply": "[" * 200_000,
    "version is 2.*Upgrade": edited(version=2, nodes={}),
    "cycle": edited(edges=[[0, 1], [1, 3], [3, 0]]),
    "edge 0 is not": edited(edges=[[0, 5]]),
    "different graphs": edited(edges=[[0, 4]]),
    "after its parent": edited(nodes=[{"kind": "graph", "parent": 0}]),
    "nested over 64": edited(nodes=[{"kind": "graph", "parent": n} for n in (None, *range(70))]),
    "'grid' in node 0": edited(nodes=[{"kind": "kernel", "grid": [1, True, 1]}]),
    "'time_us'": edited(nodes=[{"kind": "kernel", "time_us": float("nan")}]),
    "has no 'nodes'": edited(nodes=None),
    "over 256 MiB": "",
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_gets_a_one_line_error(tmp_path, capsys, message):
    with (path := tmp_path / "graph.json").open("w") as file:
        file.write(BAD[message]) or file.truncate(saved.MOST_BYTES + 1)
    with pytest.raises(ValueError, match=message):
        ug.describe(path)
    assert main(["show", str(path)]) == 1
    assert capsys.readouterr().err.count("\n") == 1


def test_show_needs_no_gpu_and_no_framework(tmp_path):
    DIAMOND.dump(tmp_path / "in.json"), named("\x1b[2Jé\ud800").dump(tmp_path / "odd.json")
    code = """
import sys; sys.modules.update(torch=None, cuda=None, cupy=None, paddle=None)
from unigraph.cli import main
runs = [["in.json"], ["odd.json"], ["in.json", "-o", "a/b.html"], ["in.json", "-ob.pdf"], ["no"]]
print([main(["show", *each]) for each in runs])
"""
    printed = output("-c", code, cwd=tmp_path, PYTHONIOENCODING="ascii")
    assert "5 nodes (2 kernel" in printed and "\x1b" not in printed
    assert printed.endswith("[0, 0, 0, 1, 1]\n") and (tmp_path / "a" / "b.html").exists()
