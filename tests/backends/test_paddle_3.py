"""Paddle 3 without a GPU: real tensors from its CPU wheel, and the calls that a capture makes."""

import inspect
from importlib import metadata, util
from types import SimpleNamespace

import numpy as np
import pytest

import unigraph as ug
from unigraph.backend import Array

if (
    not util.find_spec("paddle")
    or "paddlepaddle" not in metadata.packages_distributions()["paddle"]
):
    pytest.skip("needs Paddle's CPU wheel", allow_module_level=True)

import paddle

from unigraph_paddle import PaddleBackend, pool, private
from unigraph_paddle.first_stream import FirstStream
from unigraph_paddle.tensors import layout_of, storage_of


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "float16", "float64", "complex64"])
def test_layouts_match_the_tensors(dtype):
    tensor = paddle.to_tensor(np.arange(24).reshape(4, 6).astype(dtype))
    for view in (tensor, tensor[1:, ::2], tensor.transpose([1, 0]), tensor[2, 3], tensor[:0]):
        np.testing.assert_array_equal(layout_of(view).host_view(), view.numpy(), strict=True)
    assert storage_of(tensor[1:]).extent.start == tensor.data_ptr()


def test_parameters_and_bfloat16_have_layouts():
    assert layout_of(paddle.nn.Linear(2, 3).weight)[1:4] == ((2, 3), (12, 4), "float32")
    assert layout_of(paddle.empty([2], "bfloat16")).dtype == "bfloat16"


def test_memory_is_held_when_its_tensor_moves():
    tensor = paddle.full([1024], 7.0)
    layout, storage = layout_of(tensor), storage_of(tensor)
    paddle.full([1024], 1.0)._share_buffer_to(tensor)
    others = [paddle.zeros([1024]) for _ in range(8)]
    assert layout.address not in [each.data_ptr() for each in others]
    assert (layout.host_view()[0], storage.extent.start) == (7, layout.address)


def test_foreign_memory_is_adopted_without_a_copy():
    array: Array = ug.asarray(np.arange(6.0), backend="cpu")
    assert PaddleBackend.capabilities.foreign_memory
    assert PaddleBackend.adopt(None, array).data_ptr() == array.ptr


def test_the_cpu_wheel_is_refused_with_a_remedy():
    with pytest.raises(ug.BackendUnavailableError, match="paddlepaddle-gpu"):
        ug.get_backend("paddle")


def test_paddles_own_class_makes_the_calls_that_we_make():
    from paddle.device.cuda import graphs

    source = "".join(inspect.getsource(graphs.CUDAGraph).split())
    assert "begin_capture_with_pool_id(self._place,self._mode,self._pool_id)" in source
    assert "CoreCUDAGraph.end_capture()" in source
    assert graphs.ALL_MODES == ["global", "thread_local", "relaxed"]
    for name in ("_get_current_stream", "_set_current_stream", "is_cuda_graph_capturing"):
        assert hasattr(private.core, name)
    assert "FLAGS_allocator_strategy" in private.flags()
    assert "FLAGS_no_such_flag" not in private.flags()


@pytest.mark.parametrize(
    ("extra", "given"), [("", ()), (", enable_replace: bool = False", (False,))]
)
def test_the_begin_call_follows_the_version(monkeypatch, extra, given):
    calls = []

    def begin(*arguments):
        calls.append(arguments)

    begin.__doc__ = f"begin_capture_with_pool_id(place, mode: int, pool_id: Optional[int]{extra})"
    core = SimpleNamespace(CUDAGraph=SimpleNamespace(begin_capture_with_pool_id=begin))
    monkeypatch.setattr(private, "core", core)
    monkeypatch.setattr(private, "paddle", SimpleNamespace(CUDAPlace="gpu:{}".format))
    private.begin_function()(1, 2, 7)
    assert calls == [("gpu:1", 2, 7, *given)]


def test_the_error_names_each_dropout_that_repeats(monkeypatch):
    """A replay reseeds only the kernel of the dropout operator."""
    functional, x, fresh = paddle.nn.functional, paddle.ones([2, 2, 2, 2]), []
    calls = {name: (x,) for name in functional.__all__ if "dropout" in name}
    calls |= {"dropout1d": (x[0],), "dropout3d": (x[None],), "dropout with an axis": (x, 0.5, 1)}
    operator = paddle._C_ops.dropout
    for name, args in calls.items():
        spy = lambda *given, name=name: (fresh.append(name), operator(*given))[1]  # noqa: E731
        monkeypatch.setattr(paddle._C_ops, "dropout", spy)
        getattr(functional, name.split()[0])(*args)
    assert fresh == ["dropout"] and len(calls) >= 6
    repeating = pool._FROZEN_RANDOM.partition("plain dropout.")[2]
    assert [name for name in calls.keys() - fresh if f" {name}," not in repeating] == []


@pytest.mark.parametrize(
    ("calls", "repeats"),
    [("", False), ("dd", False), ("r", True), ("rd", True), ("dr", True), ("drd", True)],
)
def test_only_plain_dropouts_draws_are_fresh(calls, repeats):
    x, operator = paddle.ones([8]), paddle._C_ops.dropout
    draws = pool.Draws(lambda: private.state_text(private.host_generator().get_state()))
    with private.around_dropout(draws.dropout):
        for each in calls:
            paddle.nn.functional.dropout(x) if each == "d" else paddle.rand([8])
    assert (draws.would_repeat(), draws.has_dropout) == (repeats, "d" in calls)
    assert paddle._C_ops.dropout is operator


def test_operators_run_on_the_first_stream_in_order_with_the_current_one(monkeypatch):
    streams, log = [SimpleNamespace(cuda_stream=1)], []
    monkeypatch.setattr(private, "current_stream", lambda device: streams[-1])
    monkeypatch.setattr(private, "set_stream", streams.append)
    first = FirstStream(SimpleNamespace(index=0, order=lambda *pair: log.append(pair)))
    x = paddle.ones([2, 2])
    with first.keeping_operators():
        paddle.matmul(x, x)
    assert (log, len(streams)) == ([], 1)
    streams.append(SimpleNamespace(cuda_stream=2))
    with first.keeping_operators():
        results = [paddle.matmul(x, x), x @ x]
    assert log == [(2, 1), (1, 2)] * 2
    assert [each.cuda_stream for each in streams[2:]] == [1, 2] * 2
    assert [each.tolist() for each in results] == [[[2, 2], [2, 2]]] * 2
