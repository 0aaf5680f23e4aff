"""Reports a call's operators to the core. Triton, Inductor and extension kernels go unseen."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Generator

from unigraph.backend import Observer
from unigraph_torch import casts, fusion, higher_order, joins, private, seeds, wrappers
from unigraph_torch.autograd import is_tape_hook
from unigraph_torch.dispatch import (
    DispatchMode,
    has_backward,
    is_custom,
    is_operator,
)
from unigraph_torch.generators import is_registered
from unigraph_torch.operators import (
    draws_random_numbers,
    group_of,
    host_read_in,
    is_collective,
    tensors_in,
    written_by,
)
from unigraph_torch.pressure import with_second_try
from unigraph_torch.public_calls import audit_of, memory_written_by
from unigraph_torch.traffic import OTHER, Traffic
from unigraph_torch.traits import PRINT, Traits, traits_of

aten = torch.ops.aten
_TRAITS: dict[str, dict[int, Traits]] = {"cpu": {}, "cuda": {}}
"""By device type, and then by the operator's id."""
KEEP_ON_DEVICE = (
    "Keep the value on the device, as with torch.where, or move this into a ug.eager function"
)
DRAW_BEFORE = "Draw them for all rounds before it, and index them there"
_NO_GRAD = "Run it under torch.no_grad(), or use torch.where in place of a branch"
MAKE_OUTSIDE = "Make host tensors outside the function, and pass them in on the device"


class Watcher(DispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self,
        observer: Observer,
        device_type: str,
        before_capturing: Callable[[Any, Any, dict[str, Any]], None] | None = None,
    ) -> None:
        super().__init__()
        self._before_capturing = before_capturing
        self.splitter: Any = None
        """A mode whose operators it hands on, as if that were on top of it."""
        self.observer = observer
        self._type = device_type
        self.is_on_device: Callable[[torch.Tensor], bool] = attrgetter(f"is_{device_type}")
        self._traits = _TRAITS[device_type]
        self._traffic = Traffic(observer, device_type)
        self._pending: dict[int, torch.Tensor] = {}  # results of collectives, by storage
        self._outer_node = private.running_node()  # the call may itself be part of a backward

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        observer = self.observer
        if not (traits := self._traits.get(id(func))):
            if not is_operator(func):
                return self._higher_order(func, args, kwargs)
            traits = self._traits[id(func)] = traits_of(func, self._type)
        if (splitter := self.splitter) and splitter.takes(func):
            self.splitter = None
            try:
                with self:
                    return splitter.dispatch(func, args, kwargs)
            finally:
                self.splitter = splitter
        observer.dispatched += 1
        node = private.running_node()
        if traits.is_view and not (node or torch.is_grad_enabled()):
            return func(*args, **kwargs)  # most operators of a model are these
        given = tensors_in((args, kwargs) if kwargs else args)
        self._note_autograd(traits, given, node)
        if observer.is_in_body:
            self._check_in_body(func, args, kwargs, node)
        observer.uses_extensions |= traits.is_extension
        host = observer.host
        is_opened = traits.is_composite and (host or observer.capturing or observer.audit)
        if is_opened and not any(tensor.is_nested for tensor in given):
            return self.in_parts(func, args, kwargs)
        if observer.capturing:
            return self._capture(traits, args, kwargs, given)
        if traits.writes:
            observer.written |= memory_written_by(func, args, kwargs)
        if observer.audit:
            observer.audit(audit_of(traits, args, kwargs, given, self._type))
        if host and traits.may_need_host:
            run = partial(self._traffic.warm_up, host, func, args, kwargs, given)
        else:
            run = partial(func, *args, **kwargs)
        return self._with_second_try(run, func, args, kwargs)

    def note_wrappers(self, func: Any, args: Any, kwargs: Any, given: list[torch.Tensor]) -> None:
        if not (traits := self._traits.get(id(func))):
            traits = self._traits[id(func)] = traits_of(func, self._type)
        self.observer.uses_wrappers, node = True, private.running_node()
        self._note_autograd(traits, given, node)
        if self.observer.is_in_body:
            self._check_in_body(func, args, kwargs, node)
        if draws_random_numbers(func, args, kwargs) and any(map(wrappers.has_own_seeds, given)):
            self.observer.refuse(
                f"{func} draws random numbers for a DTensor, which sets the generator's state",
                "Draw them for its local tensor",
            )

    def await_collectives(self) -> None:
        """Join the functional collectives that the call has left running, as a capture has to."""
        if self.observer.capturing:
            private.wait_for(list(self._pending.values()))
        self._pending.clear()

    def _note_collective(self, name: str, result: Any) -> None:
        for each in tensors_in(result):
            if name == private.WAIT:
                self._pending.pop(private.storage_id(each), None)
            else:
                self._pending[private.storage_id(each)] = each

    def _note_autograd(self, traits: Traits, given: list[torch.Tensor], node: Any) -> None:
        """Tell the observer of the history that an operator adds, or that a backward uses up."""
        observer = self.observer
        is_recorded = traits.passes_gradients and torch.is_grad_enabled()
        if is_recorded and any(tensor.requires_grad for tensor in given):
            if traits.operator is not aten._to_copy.default:  # autocast turns gradients on for it
                observer.refuse_in_body("autograd records an operator", _NO_GRAD)
            elif casts.in_block() and torch.is_autocast_cache_enabled():
                observer.cast.add(private.storage_id(given[0]))
            observer.tracks_gradients = True
        is_spending = node not in (None, self._outer_node) and not private.backward_keeps_graph()
        if is_spending and node.next_functions:  # a leaf's node is never used up
            observer.spent.add(private.node_number(node))

    def _capture(
        self, traits: Traits, args: Any, kwargs: dict[str, Any], given: list[torch.Tensor]
    ) -> Any:
        func, observer, host = traits.operator, self.observer, self.observer.host
        if traits.only_relabels:
            if host and func is aten.lift_fresh.default and self._type == "cpu":
                return self._traffic.rehearse_upload(host, func, args[0])
            observer.is_blind |= func.overloadpacket is aten.resize_
            return func(*args, **kwargs)
        if traits.name in joins.CHUNK_CATS:
            with self:
                joined = joins.chunk_cat(*args, **kwargs)
            return joined if traits.is_builtin else None
        on_device = list(filter(self.is_on_device, given))
        target = kwargs.get("device")
        if on_device and self._before_capturing:
            self._before_capturing(func, args, kwargs)
        if host and traits.may_need_host:
            result = self._traffic.capture(self, func, args, kwargs, given)
            if result is not OTHER:
                return result
        if not traits.is_ordinary or target or len(on_device) < len(given):
            self._check(func, args, kwargs, given, on_device)
        if not on_device and (target.type != self._type if target else given):
            return func(*args, **kwargs)  # host work, on values that are guarded
        observer.uses_libraries |= not traits.is_elementary
        if not traits.is_builtin:
            writes = on_device
        elif traits.writes:
            writes = list(filter(self.is_on_device, written_by(func, args, kwargs)))
        else:
            writes = []
        if host:
            host.note_scalars(lambda: self._scalars((args, *kwargs.items())))
        with (
            observer.unmonitored() if traits.is_builtin else nullcontext(),
            observer.operator(traits.name, on_device, writes, traits.is_builtin) as allocated,
        ):
            if observer.fusion and traits.is_builtin:
                result = fusion.call(observer.fusion, func, args, kwargs, writes, self._type)
            else:
                result = func(*args, **kwargs)
            if traits.has_seeds:
                seeds.note_captured(func, result)
            allocated += filter(self.is_on_device, tensors_in(result))
        if not traits.is_builtin and func.namespace == "_c10d_functional":
            self._note_collective(traits.name, result)
        return result

    def _with_second_try(self, run: Callable[[], Any], func: Any, args: Any, kwargs: Any) -> Any:
        return run() if self._type == "cpu" else with_second_try(run, func, args, kwargs)

    def _higher_order(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        host = self.observer.host
        if not (host and (spelled_out := higher_order.in_python(func, args, kwargs))):
            return func(*args, **kwargs)
        host.traces_reads = False  # Dynamo would trace the function mode that this takes
        with self:
            return spelled_out(*args)

    def _check_in_body(self, func: Any, args: Any, kwargs: Any, node: Any) -> None:
        refuse = self.observer.refuse_in_body
        if node is not self._outer_node:
            refuse("a backward pass runs", "Move it out of the body")
        if draws_random_numbers(func, args, kwargs):
            refuse(f"{func} draws random numbers", DRAW_BEFORE)

    def _scalars(self, value: Any) -> object:
        if isinstance(value, list | tuple):
            return list(map(self._scalars, value))
        if isinstance(value, torch.Tensor):
            return None if value.device.type == self._type or value.ndim else repr(value.item())
        return None if isinstance(value, Generator | torch.ScriptObject) else repr(value)

    def _is_checkpointed(self) -> bool:
        hooks = private.saved_tensor_hooks()
        is_recomputing = private.running_node() is not self._outer_node
        return is_recomputing or bool(hooks and not is_tape_hook(hooks[0]))

    def _check(
        self, func: Any, args: Any, kwargs: Any, given: list[Any], on_device: list[Any]
    ) -> None:
        refuse = self.observer.refuse
        if func is PRINT:
            refuse("it calls torch._print, which a replay would skip", "Print outside the function")
        if is_collective(func):
            self.observer.uses_collectives = True
            group = group_of(func, args, kwargs)
            backend = "nccl" if group is None else private.group_backend(group)
            if self._type == "cuda" and not (on_device and "nccl" in (backend or "")):
                refuse(f"{func} goes through the host", "Use NCCL, with tensors on the device")
        is_tracked = torch.is_grad_enabled() and any(each.requires_grad for each in given)
        if is_tracked and is_custom(func) and not has_backward(func):
            refuse(f"{func} has no backward of its own", "Give it one, with register_autograd")
        if draws_random_numbers(func, args, kwargs) and self._is_checkpointed():
            refuse(
                "it draws random numbers under checkpointing, which rewinds the generator",
                "Keep dropout out of checkpointed parts",
            )
        generators = (each for each in (*args, *kwargs.values()) if isinstance(each, Generator))
        if not all(map(is_registered, generators)):
            refuse("it draws from a generator that it makes", "Make the generator outside it")
        if on_device and (cause := host_read_in(func, args, kwargs)):
            refuse(cause, KEEP_ON_DEVICE)
        places = {tensor.device.type for tensor in given}
        if target := kwargs.get("device"):
            places.add(target.type)
        if on_device and (others := places - {self._type, "cpu"}):
            refuse(f"it works on several devices: {self._type} and {min(others)}", "Keep to one")
        elif func.overloadpacket in (aten.copy_, aten._to_copy) and len(places) > 1:
            is_read = given[-1].device.type == self._type
            remedy = KEEP_ON_DEVICE if is_read else MAKE_OUTSIDE
            refuse("a tensor is copied between the host and the device", remedy)
