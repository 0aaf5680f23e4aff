"""One loop or branch while it is being captured."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from unigraph import trees
from unigraph.backend import GpuDevice, KernelSource, Launch, Semantics
from unigraph.backend.operand import Operand
from unigraph.capture import failure
from unigraph.capture.operator_log import OperatorLog
from unigraph.capture.session import Capture
from unigraph.control.values import Tree, needs_gradient
from unigraph.driver import conditionals
from unigraph.driver.flow import Block, Conditional, Kind
from unigraph.errors import UnsupportedError
from unigraph.location import calling_line, raising_line
from unigraph.portable.work import capture_for
from unigraph.values import Traced

# A node that no pass can see into, so that none moves or fuses work across it.
_MARKER = KernelSource(
    'extern "C" __global__ void unigraph_marker() {}', "unigraph_marker", lambda: None
)
_ONE_THREAD = Launch((1, 1, 1), (1, 1, 1), 0, ())


class Construct:
    def __init__(self, capture: Capture, name: str, parts: Sequence[Any]) -> None:
        """`parts` are its functions, and the objects that they are given."""
        self.capture, self.name = capture, name
        make_check = capture.flow.state_check
        self._check_state = make_check(name, parts) if make_check else lambda: None

    def mark(self, reads: Sequence[Operand] = (), writes: Sequence[Operand] = ()) -> int:
        """Ends a piece. The operands are those of the kernel that will take the marker's place."""
        capture = self.capture
        for each in (*reads, *writes):
            capture_for(each.backend, each.layout.device)
        stream = capture.backend.stream_handle(capture.device.index)
        capture.require_stream(stream)
        with capture.memory_tracker.work(None, stream, reads, writes):
            capture.device.launch(_MARKER, _ONE_THREAD, stream)
        return capture.flow.place_marker()

    @contextmanager
    def body(self) -> Iterator[list[Any]]:
        with self.capture.flow.body(self.name) as block:
            yield block
        self._check_state()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Inside a body. What the framework caches there may never be computed."""
        with self.capture.backend.semantics.in_body(), ExitStack() as stack:
            # No warm-up may have run it, so a library may be about to create its handle.
            stack.enter_context(self.capture.device.relaxed())
            for library in self.capture.libraries:
                stack.enter_context(self._keeping_modes(library.semantics))
            result = function(*arguments)
        _drop_caches(self.capture)
        return result

    @contextmanager
    def _keeping_modes(self, semantics: Semantics) -> Iterator[None]:
        """A mode that a body leaves switched would hold for what follows, run the body or not."""
        with semantics.under(semantics.local_modes()):
            modes = semantics.modes()
            yield
            if semantics.modes() != modes:
                # Not raised, so that the caller's code can go on to switch the other modes back.
                self.capture.fail(
                    f"a body of {self.name} leaves a mode of the framework switched",
                    "Switch it back inside the body, as a with block does",
                )

    def require_alike(self, one: Tree, other: Tree, name: str) -> None:
        """Beyond what eager calls require: only arrays can differ between two runs of a graph."""
        fail = self.capture.fail
        for tree in (one, other):
            for number in (n for n, each in tree.arrays.items() if needs_gradient(each)):
                cause = f"{tree.path(number, name)} of {self.name} needs gradients"
                raise fail(cause, "Detach it, or run this under no_grad()")
        if (at := one.changed_constant(other)) is None:
            return
        place = f"{one.path(at, name)} of {self.name}"
        if at in (*one.opaque, *other.opaque):
            cause = f"{place} is sparse, a conjugate view, of a subclass, or has attributes"
            raise fail(cause, "Use a plain, dense array")
        leaf = other.leaves[at]
        kind = "number" if isinstance(leaf, Traced) else type(leaf).__name__
        remedy = "Keep it in a device array"
        if trees.is_record(type(leaf)) and not isinstance(leaf, Traced):
            remedy = "Make its class a dataclass, or keep its arrays in a tuple or a dict"
        raise fail(f"{place} is a Python {kind} that changes", remedy)

    def conditional(
        self, node: int, kind: Kind, selector: Any, bodies: Sequence[Block]
    ) -> Conditional:
        if kind == "if" and not bodies[-1]:
            bodies = bodies[:1]
        if isinstance(self.capture.device, GpuDevice):
            conditionals.require_support(kind, len(bodies))
        return Conditional(node, kind, selector, bodies)


@contextmanager
def capturing(capture: Capture, name: str, parts: Sequence[Any]) -> Iterator[Construct]:
    """Any exception fails the capture, even if it is caught: half a construct is in the graph."""
    flow, semantics = capture.flow, capture.backend.semantics
    try:
        with ExitStack() as stack:
            if not flow.is_watched:
                stack.enter_context(semantics.watch_operators(OperatorLog(capture)))
                stack.callback(setattr, flow, "is_watched", False)
            _drop_caches(capture)  # or a loop's next round could read one that a body has freed
            yield Construct(capture, name, parts)
    except BaseException as raised:
        capture.first_error = capture.first_error or capture.blame(raised) or _error(name, raised)
        raise


def _drop_caches(capture: Capture) -> None:
    for library in capture.libraries:
        library.semantics.drop_caches()


def _error(name: str, raised: BaseException) -> BaseException:
    text = str(raised).partition("\n")[0].rstrip(".")
    where = raising_line(raised) or calling_line()
    if isinstance(raised, UnsupportedError) or text.startswith(name):
        cause, _, remedy = text.rpartition(". ")
        return failure.describe(cause, where, remedy)
    return failure.describe(
        f"capturing {name} raised {type(raised).__name__}: {text}",
        where,
        "A capture calls every body, also one that would not run, so none may raise",
    )
