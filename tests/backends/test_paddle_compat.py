"""`unigraph_paddle.compat`, on Paddle or in rehearsal."""

import inspect
import tempfile
from importlib import util
from pathlib import Path

import pytest

import unigraph as ug
from unigraph.testing.programs import affine, full, increment, value_of

if not util.find_spec("paddle"):
    pytest.skip("needs Paddle", allow_module_level=True)

from unigraph_paddle.compat import CUDAGraph, is_cuda_graph_supported


@pytest.fixture(params=["cpu", "paddle"], autouse=True)
def backend(request, choose):
    return choose(request.param)


def captured(graph, work, *args):
    graph.capture_begin(*args)
    work()
    graph.capture_end()
    return graph


def test_it_takes_every_argument_that_the_installed_paddle_does():
    from paddle.device.cuda.graphs import CUDAGraph as Theirs

    for name, method in inspect.getmembers(Theirs, inspect.isfunction):
        wanted = list(inspect.signature(method).parameters)
        assert list(inspect.signature(getattr(CUDAGraph, name)).parameters)[: len(wanted)] == wanted


def test_each_form_of_the_constructor(backend):
    import paddle

    x, place = full(0), paddle.CUDAPlace(0) if backend.name == "paddle" else None
    for graph in (CUDAGraph(True), CUDAGraph(place, "relaxed", 3, True, keep_graph=True)):
        assert captured(graph, lambda: increment(x)).instantiate() is graph.unigraph
        graph.replay()
    assert value_of(x) == 2 and is_cuda_graph_supported()
    with pytest.raises(TypeError, match="keep_graph"):
        CUDAGraph(True, keep_graph=True)
    with pytest.raises(ValueError, match="mode"):
        CUDAGraph(mode="loose")


def test_integer_ids_share_pools():
    x = full(0)
    first = captured(CUDAGraph(pool_id=0), lambda: increment(x))
    second = captured(CUDAGraph(pool_id=5), lambda: increment(x), first.pool())
    third = captured(CUDAGraph(), lambda: increment(x))
    assert first.unigraph.pool() is second.unigraph.pool() is not third.unigraph.pool()
    assert second.pool() == 0 and type(third.pool()) is int


def test_a_mode_that_overrides_the_constructors_gets_a_warning():
    x = full(0)
    captured(CUDAGraph(), lambda: increment(x), None, "thread_local")
    with pytest.warns(UserWarning, match="takes precedence"):
        captured(CUDAGraph(), lambda: increment(x), None, "relaxed").replay()
    with pytest.raises(ValueError, match="loose"):
        CUDAGraph().capture_begin(capture_error_mode="loose")
    assert value_of(x) == 1


def test_dumps_go_to_a_folder(backend, tmp_path):
    x, folder = full(0), tempfile.TemporaryDirectory(dir=tmp_path)
    graph = captured(CUDAGraph(), lambda: increment(x))
    graph.debug_dump(tmp_path / "all")
    graph.print_to_dot_files(folder, 2)
    whole, brief = (
        Path(each, "segment_0.dot").read_text() for each in (tmp_path / "all", folder.name)
    )
    assert "affine" in brief and (len(brief) < len(whole)) == backend.capabilities.raw_graphs
    folder.cleanup()


def test_raw_handles_and_pointers(choose):
    choose("paddle")
    old, new, y = full(1), full(5), full(0)
    graph = captured(CUDAGraph(enable_replace=True), lambda: affine(y, old, 2))
    graph.replace_input_ptrs([old.data_ptr()], [new.data_ptr()])
    graph.replay()
    assert value_of(y) == 10 and graph.raw_cuda_graph_exec()
    assert len(ug.describe(graph).nodes) == 1
