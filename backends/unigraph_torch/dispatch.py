"""Dispatch modes that leave results as they are. Nearly all that this takes is private API."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import cache, partial, reduce
from itertools import groupby, islice
from operator import or_
from types import FrameType
from typing import Any

import torch

# The documented way to see operators, though its module has an underscore.
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _get_current_dispatch_mode_stack,
    _pop_mode_temporarily,
)

from unigraph.errors import UnsupportedError
from unigraph_torch import private, private_wrappers
from unigraph_torch.operators import tensors_in
from unigraph_torch.wrappers import flattens, is_wrapper

_OPERATOR_CALLS = (
    torch._ops.OpOverload.__call__.__code__,
    torch._ops.OpOverloadPacket.__call__.__code__,
)
_AUTOCAST_LAYERS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}
_PYTORCHS_NAMESPACES = frozenset(("aten", "prim", "profiler", "c10d", "_c10d_functional"))
_AUTOGRAD_KERNELS = ("Autograd", "AutogradCUDA", "AutogradCPU")
_AUTOGRAD_LAYERS = (
    "AutogradFunctionality",
    "AutogradOther",
    "AutogradNestedTensor",
    "ADInplaceOrView",
)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_SNAPSHOT = torch._C.DispatchKey.PythonTLSSnapshot
_PASSED: dict[int, tuple[Any, bool, tuple[int, ...]]] = {}
"""What a mode has to know of each operator, by its id. The cache of `is_custom` holds them."""


def is_operator(func: object) -> bool:
    """Return whether a value is an operator with a schema, which higher-order ones lack."""
    return issubclass(type(func), torch._ops.OpOverload)


@cache
def is_composite(operator: Any, device_type: str) -> bool:
    """Whether the operator only calls others on this device. No public call says."""
    has_own = _has_kernel(operator, device_type.upper(), "CompositeExplicitAutograd")
    return _has_kernel(operator, _COMPOSITE.name) and not has_own


@cache
def is_custom(operator: Any) -> bool:
    """Return whether an operator's kernel may be anyone's code, which calls further operators."""
    return is_operator(operator) and operator.namespace not in _PYTORCHS_NAMESPACES


def is_custom_call(function: object) -> bool:
    """Return whether a function mode is given a custom operator, or all overloads of one."""
    if isinstance(function, torch._ops.OpOverloadPacket):
        function = getattr(function, function.overloads()[0])
    return is_operator(function) and is_custom(function)


def has_python_kernel(operator: Any, device_type: str = "cuda") -> bool:
    """Return whether a custom operator's kernel is in Python. Only a private set lists those."""
    name = operator.name().replace("::", "/")
    for key in (device_type.upper(), "CompositeExplicitAutograd", _COMPOSITE.name):
        if _has_kernel(operator, key):
            given = (key, "") if key == _COMPOSITE.name else (key,)
            return any(f"{name}/{each}" in torch.library._impls for each in given)
    return False


def _has_kernel(operator: Any, *keys: str) -> bool:
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return torch._C._dispatch_has_kernel(operator.name()) and any(map(has, keys))


def has_backward(operator: Any) -> bool:
    """Return whether an operator has a backward of its own.

    No public call says. If not, autograd records the operators that its kernel calls.
    """
    return _has_kernel(operator, *_AUTOGRAD_KERNELS, _COMPOSITE.name)


@cache
def _layers_passed(operator: Any) -> Any:
    """Return the dispatcher's layers that are rightly off by the time an operator's kernel runs.

    A mode cannot tell whether an enclosing operator has turned autocast off, as PyTorch's often do.
    So for them it comes back only if they arrive whole, which means that nothing encloses them.
    """
    names: list[str] = []
    if not is_custom(operator) or _has_kernel(operator, *_AUTOGRAD_KERNELS):
        names += _AUTOGRAD_LAYERS
    for device_type, autocast in _AUTOCAST_LAYERS.items():
        is_outermost = is_custom(operator) or is_composite(operator, device_type)
        # On the host, bilinear has no rule of its own, and relies on those of its products.
        is_bilinear = device_type == "cpu" and operator.name() == "aten::_trilinear"
        if _has_kernel(operator, autocast) or not (is_outermost or is_bilinear):
            names.append(autocast)
    return _key_set(*names)


def _key_set(*names: str) -> Any:
    core: Any = torch._C
    keys = (core.DispatchKeySet(getattr(core.DispatchKey, name)) for name in ("Undefined", *names))
    return reduce(or_, keys)


def autocast_depth() -> int:
    """Return how many autocast blocks are open."""
    count: int = torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    return count


def _layers_passed_by_callers(operator: Any) -> Any:
    """Return the autocast layers that the composite operators around this one have passed.

    PyTorch recalls only the state at the outermost operator, which may be a composite one.
    """
    blocks = autocast_depth()
    if not blocks or torch.is_inference_mode_enabled():  # there, a composite arrives whole
        return _key_set()
    is_on = any(map(torch.is_autocast_enabled, _AUTOCAST_LAYERS))
    rules, may_have_switched = [], is_on and blocks > 1
    for frame in _frames_outside():
        may_have_switched |= blocks > is_on and "autocast" in frame.f_code.co_names
        for caller in _custom_composites_in(frame):
            if may_have_switched:
                raise UnsupportedError(
                    f"{caller.name()} calls {operator.name()}, perhaps in an autocast block of its "
                    "own, which PyTorch hides while operators are watched. Keep to one block, "
                    "outside it, or call its body as a plain function."
                )
            rules += [each for each in _AUTOCAST_LAYERS.values() if _has_kernel(caller, each)]
    return _key_set(*rules)


def _frames_outside() -> Iterator[FrameType]:
    """Yield the callers' frames, up to any outer mode of ours, which has set the state right."""
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(islice(groupby(stack, lambda frame: frame.f_globals is globals()), 1, None))[1]


def _custom_composites_in(frame: FrameType) -> list[Any]:
    if frame.f_code not in _OPERATOR_CALLS:
        return []
    called = frame.f_locals["self"]
    overloads = [called] if is_operator(called) else map(called.__getattr__, called.overloads())
    return [each for each in overloads if is_custom(each) and _has_kernel(each, _COMPOSITE.name)]


def at_kernel(operator: Any) -> Any:
    """Surround a call that repeats one which a mode has met, so that it passes no layer twice."""
    return torch._C._ExcludeDispatchKeyGuard(_layers_passed(operator))


class AsDispatched:
    """An operator, called at the depth at which it was met."""

    def __init__(self, operator: Any) -> None:
        self.operator = operator
        self.__qualname__ = operator.name()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with at_kernel(self.operator):
            return self.operator(*args, **kwargs)


def are_modes_skipped() -> bool:
    """Return whether dispatch modes are off, as in a constructor that is given tensors."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)


def innermost_mode() -> Any:
    return _get_current_dispatch_mode()


def is_under_mode() -> bool:
    """Return whether this thread has a mode, or is calling one, which is then off the stack."""
    is_calling = torch._C._dispatch_tls_is_dispatch_key_excluded(_SNAPSHOT)
    return is_calling or bool(_get_current_dispatch_mode_stack())


def own_modes() -> list[TorchDispatchMode]:
    """Return the active modes, outermost first, if all are unigraph's. Otherwise return none."""
    modes = _get_current_dispatch_mode_stack()
    is_own = all(isinstance(each, DispatchMode) for each in modes) and not are_modes_skipped()
    return modes if is_own else []


def below_innermost_mode() -> AbstractContextManager[object]:
    """Suspend the innermost mode, as PyTorch does while that mode handles an operator."""
    return _pop_mode_temporarily()


def skip_modes(are_skipped: bool) -> None:
    """Suspend or resume all modes, where no `with` block can surround the work."""
    for key in (torch._C.DispatchKey.Python, torch._C.DispatchKey.PythonTLSSnapshot):
        torch._C._dispatch_tls_set_dispatch_key_excluded(key, are_skipped)


def is_autocast_pending(keys: Any) -> bool:
    """Return whether an operator that is dispatched with these keys has yet to pass autocast."""
    return any(keys.has(getattr(torch._C.DispatchKey, each)) for each in _AUTOCAST_LAYERS.values())


_NUMBERS = frozenset((bool, int, float, complex))


def _tensor_positions(operator: Any) -> tuple[int, ...]:
    """Return where an operator needs a tensor, and takes no number for one. No public call says."""
    if torch._C._should_allow_numbers_as_tensors(operator.overloadpacket.__name__):
        return ()
    kinds = (each.type for each in operator._schema.arguments if not each.kwarg_only)
    return tuple(at for at, kind in enumerate(kinds) if isinstance(kind, torch.TensorType))


def _as_tensor(number: Any) -> torch.Tensor:
    """Return the tensor that a mode has been given as a number.

    PyTorch unwraps any tensor that it has made of a number, such as a constant of TorchScript's.
    """
    widest = {float: torch.float64, complex: torch.complex128}.get(type(number))
    return torch.full((), number, dtype=widest, device="cpu")


class _Descent(threading.local):
    """Where a thread is on the way from a wrapper's operator to those on its inner tensors."""

    depth = 0
    """How many wrappers' `__torch_dispatch__` are running."""
    handover: ExitStack | None = None
    """Set while an operator is on its way back to a mode, which is to pass it to the wrapper."""


_descent = _Descent()


class DispatchMode(TorchDispatchMode):
    """A mode that sees plain tensors only. For a wrapper, it sees the operators that it runs."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Do without PyTorch's wrapper, which imports Dynamo. dynamo.py has the same effect."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and (handover := _descent.handover):
            _descent.handover = None
            handover.close()
            torch._C._dispatch_tls_set_dispatch_key_excluded(_SNAPSHOT, False)  # for overrides.py
            return NotImplemented
        if types and any(map(flattens, types)) and is_operator(func):
            given = tensors_in((args, kwargs))
            if any(map(is_wrapper, given)):
                return self._through_wrappers(func, args, kwargs or {}, given)
        if _descent.depth:
            return self._inside_wrapper(func, args, kwargs or {})
        if not (known := _PASSED.get(id(func))):
            if not is_operator(func):
                return self.dispatch(func, args, kwargs or {})
            known = _layers_passed(func), is_custom(func), _tensor_positions(func)
            _PASSED[id(func)] = known
        passed, may_be_enclosed, positions = known
        for at in positions:
            if at < len(args) and type(args[at]) in _NUMBERS:
                args = *args[:at], _as_tensor(args[at]), *args[at + 1 :]
        # PyTorch turns autocast, autograd and lazy conjugation off inside a mode, which changes
        # what a kernel computes. The way back also restores the key that turns them off. Its
        # public wrapper, `enable_reentrant_dispatch`, takes a tenth of a warm-up to watch.
        core, included = torch._C, torch._C._dispatch_tls_local_include_set()
        with core._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
            excluded = core._dispatch_tls_local_exclude_set() | passed
            if may_be_enclosed:
                excluded |= _layers_passed_by_callers(func)
            with core._ForceDispatchKeyGuard(included, excluded):
                return self.dispatch(func, args, kwargs or {})

    def _through_wrappers(self, func: Any, args: Any, kwargs: Any, given: list[Any]) -> Any:
        """Have the wrappers' class run an operator, with this mode active.

        To return `NotImplemented` does that, but tells nothing of when the class has finished. So
        the operator is dispatched once more, past any `__torch_function__`, and is declined then.
        """
        for mode in (*_get_current_dispatch_mode_stack(), self):
            if isinstance(mode, DispatchMode):
                mode.note_wrappers(func, args, kwargs, given)
        _descent.depth += 1
        try:
            with self, ExitStack() as _descent.handover:
                _descent.handover.enter_context(private.without_functions())
                return func(*args, **kwargs)
        finally:
            _descent.depth, _descent.handover = _descent.depth - 1, None

    def _inside_wrapper(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Handle a wrapper's own operator. In eager too, autocast and autograd are off for it."""
        if private_wrappers.is_faking():
            return func(*args, **kwargs)
        with torch._C._SetExcludeDispatchKeyGuard(_SNAPSHOT, False):
            return self.dispatch(func, args, kwargs)

    def note_wrappers(self, func: Any, args: Any, kwargs: Any, given: list[torch.Tensor]) -> None:
        """Take note of an operator that `dispatch` does not get, since it is given a wrapper."""

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or compiled functions would silently run uncompiled

    def in_parts(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a composite operator so that this mode sees what it is made of.

        Inference mode hands over `contiguous`, `batch_norm` and the like whole, and their schemas
        do not say what they do. The public `decompose` prefers Python versions, with other bits.
        """
        with self:
            return operator._op_dk(_COMPOSITE, *args, **kwargs)

    def in_cpu_kernel(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator's CPU kernel so that this mode sees the operators that it calls."""
        with self:
            return operator.redispatch(_key_set("CPU"), *args, **kwargs)


class LightDispatchMode(DispatchMode):
    """A mode around code that is never compiled."""

    # The inherited pair also sets flags that only Dynamo reads, and that threads race on.
    def __enter__(self) -> None:
        torch._C._push_on_torch_dispatch_stack(self)

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)
