"""What `graphed` asks about Paddle's tensors and modes, on every release that it supports."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

paddle = pytest.importorskip("paddle")

from unigraph_paddle import private, stand_ins  # noqa: E402
from unigraph_paddle.generators import State  # noqa: E402
from unigraph_paddle.semantics import PaddleSemantics  # noqa: E402
from unigraph_paddle.tensors import layout_of, storage_of  # noqa: E402

semantics = PaddleSemantics(SimpleNamespace())


def on_host(data):
    return paddle.to_tensor(data, place="cpu")


@pytest.fixture
def operators():
    if paddle.is_compiled_with_cuda():
        pytest.skip("needs Paddle's CPU wheel")


def test_an_untouched_generator_equals_itself():
    generator = private.host_generator()
    assert State(generator) == State(generator)


def test_a_generator_that_was_drawn_from_differs(operators):
    before = State(private.host_generator())
    paddle.rand([1])
    assert State(private.host_generator()) != before


def test_a_strided_tensor_has_a_storage_that_outlives_it():
    hidden = on_host(np.ones((2, 4, 8), "float32"))
    layout, storage = layout_of(hidden[:, 1]), storage_of(hidden[:, 1])
    assert storage.extent.start == hidden.data_ptr()
    del hidden
    others = [on_host(np.zeros((2, 4, 8), "float32")) for _ in range(8)]
    assert storage.extent.start not in [each.data_ptr() for each in others]
    assert (layout.host_view() == 1).all()


@pytest.mark.parametrize("dtype", ["float32", "int32", "uint8", "bool", "float64", "complex128"])
@pytest.mark.parametrize("part", [np.s_[:], np.s_[1:], np.s_[:, 1]], ids=str)
def test_a_view_has_the_layout_that_was_asked_for(dtype, part):
    whole, size = on_host(np.ones((4, 8), "float32")), np.dtype(dtype).itemsize
    wanted = layout_of(whole)._replace(
        address=whole.data_ptr() + 16, shape=(3,), strides=(2 * size,), dtype=dtype
    )
    base = whole[part]
    before = layout_of(base)
    assert layout_of(semantics.view(base, wanted)) == wanted
    assert layout_of(base) == before


def test_an_lstms_empty_dropout_state_has_a_layout(operators):
    state = paddle.nn.LSTM(8, 8)._dropout_state
    assert (layout_of(state).nbytes, storage_of(state).owner) == (0, None)


def test_a_sparse_tensor_has_no_layout(operators):
    with pytest.raises(TypeError, match="sparse"):
        layout_of(paddle.ones([2, 2]).to_sparse_coo(2))


@pytest.mark.filterwarnings("ignore:.*amp")
@pytest.mark.parametrize(
    "setting",
    [{"custom_black_list": {"matmul_v2"}}, {"custom_white_list": {"gelu"}}, {"use_promote": False}],
    ids=lambda setting: next(iter(setting)),
)
def test_amps_settings_are_among_the_modes(setting, monkeypatch):
    tracer = paddle.base.framework._dygraph_tracer()
    auto_cast = partial(paddle.amp.auto_cast, level="O2" if "use_promote" in setting else "O1")
    with auto_cast():
        usual = semantics.modes()
    with auto_cast(**setting), monkeypatch.context() as patch:
        if "use_promote" in setting and not paddle.is_compiled_with_cuda():
            patch.setattr(tracer, "_use_promote", not tracer._use_promote)  # only a GPU sets it
        assert semantics.modes() != usual
    with auto_cast():
        assert semantics.modes() == usual


def test_flags_that_choose_kernels_are_among_the_modes():
    usual = semantics.modes()
    paddle.set_flags({"FLAGS_use_stride_kernel": False})
    try:
        assert semantics.modes() != usual
    finally:
        paddle.set_flags({"FLAGS_use_stride_kernel": True})


def test_the_stand_ins_pass_their_self_test():
    assert stand_ins.pass_self_test()


def test_questions_about_an_object_run_none_of_its_code():
    class Untouchable:
        def __getattribute__(self, name):
            raise AssertionError(name)

    value = Untouchable()
    assert semantics.cells_of(value) == [] and semantics.host_view(value) is None
    assert not semantics.uses_gradients(value)
