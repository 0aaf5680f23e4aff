import asyncio
import sys

import pytest

import unigraph as ug
from unigraph import config
from unigraph.backend import registry, selection
from unigraph.testing.programs import on_thread


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.delenv("UNIGRAPH_BACKEND", raising=False)
    (tmp_path / "inner").mkdir()
    monkeypatch.chdir(tmp_path / "inner")
    yield tmp_path
    ug.set_backend(None)


def chosen():
    return registry.name_in(selection.setting_in_force())


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (" PyTorch ", "torch"),
        ("PaddlePaddle", "paddle"),
        ("cuda-python", "cuda"),
        ("CUDA Python", "cuda"),
        ("cuda_python\r", "cuda"),
        ('"CuPy"', "cupy"),
        ("", "auto"),
        ("  ", "auto"),
    ],
)
def test_names_as_people_write_them(monkeypatch, written, meant):
    monkeypatch.setenv("UNIGRAPH_BACKEND", written)
    assert chosen() == meant


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("unigraph.toml", ""),
        ("unigraph.toml", "[tool.unigraph]"),
        ("pyproject.toml", "[tool.unigraph]"),
    ],
)
def test_files_as_people_save_them(project, name, header, encoding, newline):
    text = f'{header}\n# café\nBackend = " PyTorch"\nmode = "Thread-Local "\n'
    (project / name).write_text(text, encoding, newline=newline)
    assert (chosen(), config.capture_mode()) == ("torch", "thread_local")


@pytest.mark.parametrize(
    ("name", "text", "advice"),
    [
        ("unigraph.toml", 'backend = "troch"', "Did you mean 'torch'"),
        ("unigraph.toml", 'bakend = "cpu"', "Did you mean 'backend'"),
        ("unigraph.toml", 'backend = "cpu"\nmode = "relaxd"', "Did you mean 'relaxed'"),
        ("unigraph.toml", "backend = torch", "line 1"),
        ("unigraph.toml", "backend = 3", "in quotes"),
        ("unigraph.toml", 'backend = "cpu"\nBackend = "cuda"', "twice"),
        ("pyproject.toml", '[tool.unigraph\nbackend = "cpu"', "not valid TOML"),
        ("pyproject.toml", '[tool.unigrpah]\nbackend = "cpu"', "Did you mean [tool.unigraph]"),
        ("pyproject.toml", 'tool.unigraph = "cpu"', "not a table"),
    ],
)
def test_mistakes_name_the_file_and_the_remedy(project, name, text, advice):
    (project / name).write_text(text)
    with pytest.raises(ug.ConfigError) as caught:
        ug.CUDAGraph()
    assert str(project / name) in str(caught.value)
    assert advice in str(caught.value)


@pytest.mark.parametrize("unrelated", ["[tool.other]", "not toml ["])
def test_a_pyproject_without_the_table_is_passed_over(project, unrelated):
    (project / "unigraph.toml").write_text('backend = "cupy"')
    (project / "inner" / "pyproject.toml").write_text(unrelated)
    assert chosen() == "cupy"


def test_the_order_of_precedence(project, monkeypatch):
    (project / "unigraph.toml").write_text('backend = "torch"')
    (project / "inner" / "pyproject.toml").write_text('[tool.unigraph]\nbackend = "cupy"')
    assert chosen() == "cupy"
    monkeypatch.setenv("UNIGRAPH_BACKEND", "paddle")
    assert chosen() == "paddle"
    assert ug.backend_of(ug.zeros(1, backend="cpu")).name == "cpu"
    ug.set_backend("cpu")
    assert chosen() == "cpu"
    with ug.use_backend("auto"):
        assert (chosen(), on_thread(chosen)) == ("auto", "cpu")
    ug.set_backend(None)
    assert chosen() == "paddle"


def test_use_backend_is_per_task():
    async def inside():
        with ug.use_backend("cpu"):
            await asyncio.sleep(0.01)
            return chosen()

    async def outside():
        return chosen()

    async def both():
        return await asyncio.gather(inside(), outside())

    assert asyncio.run(both()) == ["cpu", "auto"]


def test_a_named_backend_that_is_unusable_is_an_error(monkeypatch):
    monkeypatch.setattr(registry, "_loaded", {})
    monkeypatch.setattr(registry, "_failed", {})
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delitem(sys.modules, "unigraph_cupy", raising=False)
    with pytest.raises(ug.BackendUnavailableError, match=r"set_backend.*pip install cupy"):
        ug.set_backend("cupy")
    with pytest.raises(ValueError, match="Did you mean 'cupy'"):
        ug.CUDAGraph(backend="cuppy")
    assert chosen() == "auto"
