"""The recipes for other libraries in docs/programs.md give eager's bits, and replay."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from twins import as_eager, is_cupti_taken
from unigraph import UnigraphWarning

pytestmark = pytest.mark.paths("native")

PAGE = Path(__file__).parents[2] / "docs" / "programs.md"


@pytest.fixture
def run(torch_device, tmp_path, monkeypatch):
    """Runs the code under a heading, with `wrap` for `ug.graphed`. Gives all names so far."""
    monkeypatch.chdir(tmp_path)
    names = {"torch": torch, "device": torch_device.type}
    names["sizes"] = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}

    def run(heading, wrap, **more):
        code = re.search(rf"^## {heading}\n.*?```python\n(.*?)```", PAGE.read_text(), re.M | re.S)
        names.update(more, ug=SimpleNamespace(graphed=wrap))
        exec(re.sub(r"^assert .*", "", code[1], flags=re.M), names)
        return SimpleNamespace(**names)

    return run


@pytest.fixture
def train(run):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    return lambda wrap: run("Trainer", wrap, transformers=transformers)


def test_trainer(train):
    as_eager(lambda wrap: train(wrap).bert.state_dict().values(), replays=6)


def test_sentence_transformers(run, train, torch_device):
    pytest.importorskip("sentence_transformers")
    if torch_device.type == "cuda" and is_cupti_taken():  # the tokenizer cannot then be checked
        pytest.skip("A profiler has taken CUPTI in this process.")
    train(lambda model: model)
    as_eager(lambda wrap: [run("Sentence Transformers", wrap).embeddings], replays=6)


def test_diffusers(run):
    pytest.importorskip("diffusers")
    as_eager(lambda wrap: run("Diffusers", wrap).images, replays=9)


def test_detectors(run):
    pytest.importorskip("torchvision")
    with pytest.warns(UnigraphWarning, match="These parts replay: .*backbone"):
        stats = as_eager(lambda wrap: run("Detectors", wrap).found, replays=0)
    assert stats.parts["backbone"].replays >= 4
