"""`graphed` and captures by hand, with Paddle's own layers and operators.

To run these alone on a GPU build of Paddle:

    UNIGRAPH_TEST_BACKENDS=paddle pytest --pyargs unigraph.testing.paddle_layers
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pytest

import unigraph as ug
from unigraph.backend import Backend, registry
from unigraph.testing.base import BackendTests
from unigraph.testing.programs import new_stream

_LAYERS: dict[str, tuple[Callable[[Any], Any], tuple[int, ...]]] = {
    "mlp": (
        lambda nn: nn.Sequential(
            nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Dropout(), nn.Linear(16, 4)
        ),
        (2, 8),
    ),
    "convolutional": (
        lambda nn: nn.Sequential(
            nn.Conv2D(3, 4, 3), nn.BatchNorm2D(4), nn.ReLU(), nn.MaxPool2D(2), nn.Flatten()
        ),
        (2, 3, 8, 8),
    ),
    "lstm": (lambda nn: nn.LSTM(8, 8, num_layers=2), (2, 3, 8)),
    "gru": (lambda nn: nn.GRU(8, 8, direction="bidirect"), (2, 3, 8)),
    "transformer": (lambda nn: nn.TransformerEncoderLayer(8, 2, 16, activation="gelu"), (2, 4, 8)),
}

# Functions of an argument and of state, both of shape (4, 4).
_VIEWS: dict[str, Callable[[Any, Any], Any]] = {
    "product": lambda x, state: x @ state,
    "transposed result": lambda x, state: (x + state).transpose([1, 0]),
    "column": lambda x, state: (x + state)[:, 1],
    "overlapping results": lambda x, state: (y := x + state, y[1:, ::2]),
    "views of what was given": lambda x, state: (x + state, x[:, 1], state[1:]),
    "reinterpreted results": lambda x, state: ((y := (x + state).flatten()).view("uint8"), y),
}


def paddle_for(backend: Backend) -> Iterator[Any]:
    """Yield Paddle, set to make the backend's tensors without gradients; or skip the test."""
    if backend.name not in ("cpu", "paddle"):
        pytest.skip(f"the {backend.name} backend does not run Paddle's layers")
    paddle = pytest.importorskip("paddle")
    if garbage := [each for each in backend.caveats() if "garbage" in each]:
        pytest.skip(garbage[0])
    usual = paddle.get_device()
    paddle.set_device("cpu" if backend.name == "cpu" else f"gpu:{backend.current_device()}")
    try:
        if registry.find_owner(paddle.empty([1])) is None:
            pytest.skip(f"the cpu backend cannot rehearse Paddle {paddle.__version__}")
        with paddle.no_grad():
            yield paddle
    finally:
        paddle.set_device(usual)


def random_tensor(paddle: Any, *shape: int) -> Any:
    return paddle.to_tensor(np.random.default_rng().standard_normal(shape, "float32"))


def bits_of(value: Any) -> Any:
    """Return what has to be equal in two results, which may be nested tuples of tensors."""
    if isinstance(value, list | tuple):
        return list(map(bits_of, value))
    return tuple(value.shape), value.dtype, value.numpy().tobytes()


def _layer(paddle: Any, name: str) -> tuple[Any, Callable[[], Any]]:
    """Return the layer in eval(), and a maker of its arguments."""
    make, shape = _LAYERS[name]
    layer = make(paddle.nn)
    layer.eval()
    return layer, lambda: random_tensor(paddle, *shape)


def _check_calls(fast: Any, function: Any, make: Callable[[], Any]) -> None:
    """Four calls give eager's bits and keep them, and at least the last two are replays."""
    before, arguments = fast.stats().replays, [make() for _ in range(4)]
    results = list(map(fast, arguments))
    assert bits_of(results) == bits_of(list(map(function, arguments)))
    assert fast.stats().replays >= before + 2


class PaddleLayerTests(BackendTests):
    @pytest.fixture
    def paddle(self, backend: Backend) -> Iterator[Any]:
        yield from paddle_for(backend)

    @pytest.mark.parametrize("name", _LAYERS)
    def test_a_paddle_layer_replays_with_eagers_bits(self, paddle: Any, name: str) -> None:
        layer, make = _layer(paddle, name)
        _check_calls(ug.graphed(layer, fallback="raise"), layer, make)

    def test_the_layers_of_a_call_that_falls_back_replay(self, paddle: Any) -> None:
        layer, make = _layer(paddle, "mlp")
        names, copies = list(vars(layer)), []

        def function(x: Any) -> Any:
            paddle.seed(0)  # an effect that no replay can repeat
            copies.append(copy.deepcopy(layer))
            return layer(x)

        fast, arguments = ug.graphed(function, fallback="silent"), [make() for _ in range(12)]
        results = list(map(fast, arguments))
        assert bits_of(results) == bits_of(list(map(layer, arguments)))
        assert fast.stats().parts["layer"].replays >= 4 and not fast.stats().replays
        assert list(vars(layer)) == list(vars(copies[-1])) == names

    @pytest.mark.parametrize("name", _LAYERS)
    def test_a_paddle_layer_is_captured_by_hand_on_any_stream(
        self, paddle: Any, backend: Backend, name: str
    ) -> None:
        layer, make = _layer(paddle, name)
        x = make()
        layer(x)
        for stream in (None, new_stream(backend)):
            with ug.graph(ug.CUDAGraph(), stream=stream) as graph:
                y = layer(x)
            ug.copy(x, make())
            graph.replay()
            assert bits_of(y) == bits_of(layer(x))

    @pytest.mark.parametrize("is_strided", [False, True], ids=["dense", "strided"])
    @pytest.mark.parametrize("name", _VIEWS)
    def test_paddle_views_may_be_arguments_state_and_results(
        self, paddle: Any, name: str, is_strided: bool
    ) -> None:
        def make() -> Any:
            tensor = random_tensor(paddle, 4, 9 if is_strided else 4)
            return tensor[:, 1::2].transpose([1, 0]) if is_strided else tensor

        state, view = make(), _VIEWS[name]

        def function(x: Any) -> Any:
            return view(x, state)

        _check_calls(ug.graphed(function, fallback="raise"), function, make)

    def test_a_paddle_result_may_reinterpret_an_argument(self, paddle: Any) -> None:
        def function(x: Any) -> Any:
            return x.view("int32"), x.view("int32") + 1

        _check_calls(ug.graphed(function), function, lambda: random_tensor(paddle, 2, 4))

    @pytest.mark.parametrize("name", ["mlp", "convolutional", "lstm"])
    def test_paddle_weights_may_be_reloaded(self, paddle: Any, name: str) -> None:
        layer, make = _layer(paddle, name)
        fast = ug.graphed(layer, fallback="raise")
        _check_calls(fast, layer, make)
        for as_loaded in (lambda tensor: tensor, lambda tensor: tensor.numpy()):
            other = _layer(paddle, name)[0].state_dict().values()
            layer.set_state_dict(dict(zip(layer.state_dict(), map(as_loaded, other), strict=True)))
            _check_calls(fast, layer, make)

    def test_paddle_weights_may_be_replaced(self, paddle: Any) -> None:
        (layer, make), other = _layer(paddle, "mlp"), _layer(paddle, "mlp")[0]
        fast = ug.graphed(layer, fallback="raise")
        for replace in (
            lambda: None,
            lambda: setattr(layer[0], "weight", other[0].weight),
            lambda: layer.__setitem__(4, other[4]),
            lambda: setattr(layer[0].bias, "data", random_tensor(paddle, 16)),
        ):
            replace()
            _check_calls(fast, layer, make)

    @pytest.mark.filterwarnings("ignore:.*amp_guard")
    def test_each_of_paddles_amp_lists_has_its_own_graph(self, paddle: Any) -> None:
        layer, make = _layer(paddle, "mlp")
        fast, linear = ug.graphed(layer, fallback="raise"), {"matmul_v2", "linear_v2"}
        for lists in ({}, {"custom_black_list": linear}, {"custom_white_list": {"gelu"}}, {}):
            with paddle.amp.auto_cast(**lists):
                _check_calls(fast, layer, make)
        assert fast.stats().graphs == 3  # on the host, Paddle takes the lists and casts nothing

    def test_paddle_reads_numbers_and_draws_replay(self, paddle: Any) -> None:
        layer, make = _layer(paddle, "transformer")
        layer.train()

        def function(x: Any, step: float) -> Any:
            y = paddle.scale(layer(x), step) + step * paddle.randn(x.shape)
            return y / float(y.abs().max()) if x.sum() > 0 else paddle.multinomial(y[0].exp())

        fast, results = ug.graphed(function, fallback="raise"), []
        arguments = [(make().abs() * (-1) ** (n // 6), 0.1 * n + 0.1) for n in range(24)]
        for each in (fast, function):
            paddle.seed(0)
            results.append(bits_of([*(each(*row) for row in arguments), paddle.rand([4])]))
        assert results[0] == results[1]
        assert fast.stats().replays >= 16 and fast.stats().captures <= 2

    def test_a_paddle_layer_in_eval_asks_for_no_grad(self, paddle: Any) -> None:
        layer, make = _layer(paddle, "mlp")
        fast, x = ug.graphed(layer, fallback="warn"), make()
        with paddle.enable_grad(), pytest.warns(ug.UnigraphWarning, match=r"no_grad\(\).*eval\(\)"):
            results = [fast(x) for _ in range(3)]
        assert bits_of(results) == [bits_of(layer(x))] * 3
        assert not (fast.stats().replays or any(each.stop_gradient for each in results))
        _check_calls(fast, layer, make)


class TestPaddleLayers(PaddleLayerTests):
    backends = ("cpu", "paddle")
