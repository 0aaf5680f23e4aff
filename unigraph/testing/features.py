"""Tests which features `graphed` replays on a backend, and that the others give eager's results."""

from __future__ import annotations

import importlib
import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any, ClassVar, NamedTuple

import pytest

import unigraph as ug
from unigraph.backend import Array, Backend
from unigraph.backend.registry import find_owner
from unigraph.runner.policy import thresholds
from unigraph.testing.base import BackendTests
from unigraph.testing.paddle_layers import paddle_for
from unigraph.testing.programs import SIZE, affine, full, value_of

_CALLS = 24
Wrap = Callable[..., Any]


def _doubled(x: Any, factor: float = 2) -> Any:
    return affine(ug.empty(like=x), x, factor)


def _changing_numbers(wrap: Wrap, _: Any) -> Iterator[object]:
    fast = wrap(_doubled)
    yield from (fast(full(1), call / 3) for call in range(_CALLS))


def _effects(wrap: Wrap, _: Any) -> Iterator[object]:
    printed = io.StringIO()

    def function(x: Any) -> Any:
        print("called", file=printed)
        return _doubled(x)

    fast = wrap(function)
    yield from (fast(full(call)) for call in range(_CALLS))
    yield printed.getvalue()


def _eager_breaks(wrap: Wrap, _: Any) -> Iterator[object]:
    through_host = ug.eager(lambda y: full(value_of(y)))
    fast = wrap(lambda x: _doubled(through_host(_doubled(x))))
    yield from (fast(full(call)) for call in range(_CALLS))


def _full(library: Any, value: float, size: int = SIZE) -> Any:
    """Return a library's own array of one value. On `cpu`, `full` would give unigraph's."""
    array = full(value, size)
    return library.as_tensor(ug.to_numpy(array)) if isinstance(array, Array) else array


def _host_reads(wrap: Wrap, library: Any) -> Iterator[object]:
    fast = wrap(lambda x: x * 2 if float(x.sum()) > 0 else x - 1)
    yield from (fast(_full(library, call + 1)) for call in range(_CALLS))


def _random_draws(wrap: Wrap, library: Any) -> Iterator[object]:
    ways: dict[str, tuple[Callable[[], object], Callable[[Any], Any]]] = {
        "torch": (lambda: library.manual_seed(0), lambda x: library.rand_like(x)),
        "cupy": (lambda: library.random.seed(0), lambda x: library.random.rand(SIZE)),
        "paddle": (lambda: library.seed(0), lambda x: library.rand([SIZE])),
    }
    seed, draw = ways[library.__name__]
    seed()
    fast = wrap(lambda x: x * draw(x))
    yield from (fast(_full(library, call)) for call in range(_CALLS))


def _gradients(wrap: Wrap, library: Any) -> Iterator[object]:
    fast = wrap(lambda x: (x * x).tanh())
    for call in range(_CALLS):
        x = _full(library, call / _CALLS)
        if library.__name__ == "paddle":
            x.stop_gradient = False
        else:
            x.requires_grad = True
        with library.enable_grad():
            fast(x).sum().backward()
        yield x.grad


def _chain(x: Any) -> Any:
    for _ in range(40):
        x = x * x * 0.5 + 0.25
    return x


def _changing_sizes(wrap: Wrap, library: Any) -> Iterator[object]:
    fast = wrap(lambda history: _chain(history.max()))
    yield from (fast(_full(library, 0.5, SIZE + 4 * call)) for call in range(_CALLS))


def _parts(wrap: Wrap, library: Any) -> Iterator[object]:
    base = library.nn.Module if library.__name__ == "torch" else library.nn.Layer
    layer = type("Chain", (base,), {"forward": lambda self, x: _chain(x)})()
    numbers = iter(range(_CALLS))  # no replay can advance an iterator
    fast = wrap(lambda x: layer(x) + next(numbers))
    yield from (fast(_full(library, 0.5)) for _ in range(_CALLS))


def _fusion(wrap: Wrap, library: Any) -> Iterator[object]:
    fast = wrap(_chain, optimize=True)
    yield from (fast(_full(library, call / _CALLS)) for call in range(_CALLS))


def _mostly_replays(stats: ug.Stats) -> bool:
    return stats.replays >= _CALLS // 2 > stats.captures


class Feature(NamedTuple):
    """A program that needs one feature, and how to tell from its stats that the feature worked."""

    program: Callable[[Wrap, Any], Iterator[object]]
    """Takes a stand-in for `graphed` and the arrays' library, and yields what must be eager's."""
    libraries: tuple[str, ...] = ()
    """Those that it can be written for. With none, it uses only unigraph's portable functions."""
    works: Callable[[ug.Stats], bool] = _mostly_replays


_ARRAYS, _LAYERS = ("torch", "cupy", "paddle"), ("torch", "paddle")
FEATURES = {
    "Changing numbers": Feature(_changing_numbers),
    "Effects": Feature(_effects),
    "Eager breaks": Feature(_eager_breaks),
    "Host reads": Feature(_host_reads, _ARRAYS),
    "Random draws": Feature(_random_draws, _ARRAYS),
    "Gradients": Feature(_gradients, _LAYERS),
    "Changing sizes": Feature(_changing_sizes, _ARRAYS),
    "Parts": Feature(_parts, _LAYERS, lambda stats: any(e.replays for e in stats.parts.values())),
    "Fusion": Feature(_fusion, _ARRAYS, lambda stats: bool(stats.fused)),
}


class FeatureTests(BackendTests):
    features: ClassVar[Mapping[str, Mapping[str, bool]]] = {}
    """Whether each feature is to work, by the package of the backend's arrays. It may have gaps."""

    @pytest.mark.parametrize("name", FEATURES)
    def test_a_feature_works_where_it_is_declared(
        self, backend: Backend, name: str, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        # Fusion is kept only if it is timed as faster, which a shared GPU leaves to chance.
        monkeypatch.setattr(thresholds, "FUSED_RATIO", float("inf"))
        program, libraries, works = FEATURES[name]
        package = type(full(0)).__module__.partition(".")[0]
        if libraries and backend.name == "cpu":
            package = next(filter(find_spec, _LAYERS), package)
        declared = self.features.get(name, {}).get(package)
        if libraries and package not in libraries:
            assert declared is None
            pytest.skip(f"{backend.name}'s arrays have no such operations")
        if program is _fusion and not backend.capabilities.raw_graphs:
            pytest.skip("it runs no kernels")
        wrapped: list[ug.Graphed[..., Any]] = []

        def wrap(function: Callable[..., Any], **options: Any) -> Any:
            wrapped.append(ug.graphed(function, fallback="silent", **options))
            return wrapped[0]

        def run(wrapper: Wrap) -> list[object]:
            values = program(wrapper, importlib.import_module(package))
            return [ug.to_numpy(e).tobytes() if find_owner(e) else e for e in values]

        needs_paddle = libraries and package == "paddle"
        with contextmanager(paddle_for)(backend) if needs_paddle else nullcontext():
            assert run(wrap) == run(lambda function, **_: function)
        assert declared in (None, works(wrapped[0].stats())), wrapped[0].stats()
