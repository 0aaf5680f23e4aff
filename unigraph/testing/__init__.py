"""The conformance suite: what every backend must do, as pytest tests.

class TestMine(ConformanceSuite):
    backends = ("mine",)
"""

from pkgutil import iter_modules

import pytest

pytest.register_assert_rewrite(*(f"{__name__}.{each.name}" for each in iter_modules(__path__)))

from unigraph.testing.base import BackendTests, backends_under_test, require_backend  # noqa: E402
from unigraph.testing.breaks import BreakTests  # noqa: E402
from unigraph.testing.control import ControlFlowTests  # noqa: E402
from unigraph.testing.dumps import DumpTests  # noqa: E402
from unigraph.testing.failures import FailureTests  # noqa: E402
from unigraph.testing.features import FeatureTests  # noqa: E402
from unigraph.testing.graphed import GraphedTests  # noqa: E402
from unigraph.testing.lifecycle import LifecycleTests  # noqa: E402
from unigraph.testing.machine import StateMachineTests  # noqa: E402
from unigraph.testing.memory import MemoryTests  # noqa: E402
from unigraph.testing.paddle_layers import PaddleLayerTests  # noqa: E402
from unigraph.testing.pointers import PointerTests  # noqa: E402
from unigraph.testing.portable import PortableTests  # noqa: E402
from unigraph.testing.streams import StreamTests  # noqa: E402

__all__ = ["BackendTests", "ConformanceSuite", "backends_under_test", "require_backend"]


class ConformanceSuite(
    LifecycleTests,
    FailureTests,
    StreamTests,
    MemoryTests,
    PortableTests,
    DumpTests,
    PointerTests,
    StateMachineTests,
    GraphedTests,
    FeatureTests,
    BreakTests,
    ControlFlowTests,
    PaddleLayerTests,
):
    """Subclass it under a name that starts with `Test`, and set `backends`."""
