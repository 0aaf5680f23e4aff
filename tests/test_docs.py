"""Every Python block of the README and the docs runs. The blocks of a page share their names."""

import importlib.util
import re
import runpy
from pathlib import Path

import pytest

import unigraph as ug
from processes import NO_GPU, python

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"
# The tutorial falls back on purpose, and has a test of its own.
RECIPES = [page for page in PAGES if page != TUTORIAL and "```python" in page.read_text()]
# The library that a block needs if it has some text. Without it, the rest of the page still runs.
OPTIONAL = {
    "import sentence_transformers": "sentence_transformers",
    '"tuned"': "accelerate",  # the folder that transformers' Trainer writes
    "import diffusers": "diffusers",
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", RECIPES, ids=lambda page: page.name)
def test_the_code_runs(page, torch_device, tmp_path):
    for library in re.findall(
        r"^(?:import|from) (transformers|peft|lightning|cupy|numba)\b", page.read_text(), re.M
    ):
        if not importlib.util.find_spec(library):
            pytest.skip(f"The page needs {library}.")
        if library == "cupy" and torch_device.type == "cpu":
            pytest.skip("The page needs a GPU.")
    shim = "import numpy; numpy.row_stack = numpy.vstack"  # which Numba still asks for
    lacking = [text for text, library in OPTIONAL.items() if not importlib.util.find_spec(library)]
    left_out = [*lacking, "stats().parts"]  # that falls back on purpose, and has a test of its own
    code = [each for each in blocks(page, "python") if not any(text in each for text in left_out)]
    (script := tmp_path / "page.py").write_text("\n".join([shim, *code]))
    strict = {"UNIGRAPH_BACKEND": ug.get_backend().name, "UNIGRAPH_FALLBACK": "raise"}
    done = python(script, cwd=tmp_path, **strict)
    assert done.returncode == 0 and "UnigraphWarning" not in done.stderr, done.stderr


def test_the_readme_prints_each_loss_and_replays(torch_device, tmp_path):
    (script := tmp_path / "readme.py").write_text(*blocks(ROOT / "README.md", "python"))
    *lines, last = python(script, UNIGRAPH_BACKEND=ug.get_backend().name).stdout.splitlines()
    steps, losses = zip(*(line.split(": loss ") for line in lines), strict=True)
    assert list(steps) == [f"step {number}" for number in range(20)]
    assert len(set(losses)) == 20 and int(last.split()[0]) >= 12


def test_the_tutorial_prints_what_it_quotes(torch_device, tmp_path):
    (script := tmp_path / "tutorial.py").write_text("\n".join(blocks(TUTORIAL, "python")))
    done = python(script, cwd=tmp_path, UNIGRAPH_BACKEND=ug.get_backend().name)
    assert done.returncode == 0, done.stderr
    warnings = re.findall("UnigraphWarning: .*", done.stderr.replace(str(script), script.name))
    quoted = " ".join("".join(blocks(TUTORIAL, "text")).split())
    (warning,) = warnings
    assert warning in quoted
    quoted, printed = quoted.replace(f"{warning} ", ""), " ".join(done.stdout.split())
    assert printed[: len(quoted)] == quoted  # The graph's kernels follow, and differ by device.
    assert (tmp_path / "step.html").exists()


def test_the_architecture_page_quotes_its_trace(tmp_path):
    pytest.importorskip("torch")
    page = ROOT / "docs" / "architecture.md"
    (script := tmp_path / "step.py").write_text(*blocks(page, "python"))
    assert [python(script, **NO_GPU, UNIGRAPH_BACKEND="cpu").stdout] == blocks(page, "text")


def test_the_chart_has_the_performance_pages_figures():
    chart = runpy.run_path(str(ROOT / "benchmarks" / "chart.py"))
    assert len(workloads := chart["workloads"]()) == 16
    assert chart["draw"](workloads) == (ROOT / "docs" / "speed.svg").read_text()


def test_the_formats_example_opens(tmp_path):
    (tmp_path / "graph.json").write_text(*blocks(ROOT / "docs" / "graph-format.md", "json"))
    assert [node.name for node in ug.describe(tmp_path / "graph.json").nodes] == ["", "axpy"]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.S)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
