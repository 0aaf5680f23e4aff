"""Hands the core those dispatched operators that read the device, or upload to it."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from unigraph.backend import Host, Observer
from unigraph_torch.dispatch import AsDispatched
from unigraph_torch.operators import (
    host_read_in,
    is_masked_fill,
    map_tensors,
    may_read_on_host,
    written_by,
)
from unigraph_torch.tensors import layout_of

aten = torch.ops.aten
Tensor = torch.Tensor

OTHER: Any = object()
"""For an operator that is neither."""
ITEM, COPY = "item()", "a copy to the host"

_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_NORMALS = {aten.normal.Tensor_Tensor, aten.normal.float_Tensor}
_COPIES = {aten._to_copy, aten.copy_}
# Their modules take another path, with other bits, under a function mode.
_SHORTCUTS = {aten._native_multi_head_attention, aten._transformer_encoder_layer_fwd}
_LARGEST_UPLOAD = 16 << 20


def may_matter(operator: Any) -> bool:
    """Return whether an operator has to be shown to `Traffic`."""
    is_listed = operator.overloadpacket in _INDEXING | _COPIES | _SHORTCUTS
    is_listed |= operator in _NORMALS
    return operator.namespace == "aten" and (is_listed or may_read_on_host(operator))


class Traffic:
    def __init__(self, observer: Observer, device_type: str) -> None:
        self._observer, self._type = observer, device_type

    def warm_up(self, host: Host, func: Any, args: Any, kwargs: Any, given: list[Tensor]) -> Any:
        host.traces_reads &= func.overloadpacket not in _SHORTCUTS
        if func in _NORMALS and self._is_on_device(args[1]):
            _check_deviations(host, args[1])
        if name := self._read_in(func, args, kwargs, given):
            return host.read(name, func, args, kwargs)
        for staged in self._staged(func, args, kwargs, given).values():
            host.upload(_bytes_of(staged), None)
        return func(*args, **kwargs)

    def capture(
        self,
        mode: AbstractContextManager[Any],
        func: Any,
        args: Any,
        kwargs: Any,
        given: list[Tensor],
    ) -> Any:
        """`mode` is to see any operator that is called in this one's place."""
        host = self._observer.host
        assert host
        if func in _NORMALS and all(map(self._is_on_device, given)):
            with mode:
                return _normal(*args, **kwargs)
        if name := self._read_in(func, args, kwargs, given):
            args, kwargs = map_tensors(self._lasting, (args, kwargs))
            function = Tensor.item if name is ITEM else AsDispatched(func)
            return host.read(name, function, args, kwargs, written_by(func, args, kwargs))
        if not (staged := self._staged(func, args, kwargs, given)):
            return OTHER
        device = kwargs.get("device") or next(e.device for e in given if self._is_on_device(e))
        uploaded = {key: self._upload(host, each, device) for key, each in staged.items()}
        if func.overloadpacket is aten._to_copy:
            return uploaded.popitem()[1]
        with mode:
            return func(*map_tensors(lambda each: uploaded.get(id(each), each), args), **kwargs)

    def rehearse_upload(self, host: Host, func: Any, data: Tensor) -> Tensor:
        """On the host the data is there already, and the recorder makes a copy of it."""
        host.note_scalars(lambda: layout_of(data).host_view(data).tobytes())
        with self._observer.operator("upload", [], [], True) as allocated:
            allocated.append(func(data))
        return allocated[0]  # type: ignore[no-any-return]

    def _is_on_device(self, tensor: Tensor) -> bool:
        return tensor.device.type == self._type

    def _lasting(self, tensor: Tensor) -> Tensor:
        return tensor if self._is_on_device(tensor) else tensor.clone()

    def _read_in(self, func: Any, args: Any, kwargs: Any, given: list[Tensor]) -> str | None:
        if not any(map(self._is_on_device, given)) or not all(map(_is_plain, given)):
            return None
        if func is aten._local_scalar_dense.default:
            return ITEM
        if func is aten._to_copy.default and self._type != "cpu":
            is_download = kwargs.get("device") == torch.device("cpu")
            return COPY if is_download and not kwargs.get("non_blocking") else None
        if "out" in kwargs or not host_read_in(func, args, kwargs):  # that would be resized
            return None
        return str(func.name())

    def _staged(self, func: Any, args: Any, kwargs: Any, given: list[Tensor]) -> dict[int, Tensor]:
        """The host tensors that it uploads, by id, each as dense and typed as it will arrive."""
        sources = [each for each in given if each.is_cpu and self._type != "cpu"]
        if not sources or not all(_is_plain(e) and e.nbytes <= _LARGEST_UPLOAD for e in sources):
            return {}
        if func is aten._to_copy.default:
            if getattr(kwargs.get("device"), "type", None) != self._type:
                return {}
            on_host = {"device": args[0].device, "pin_memory": False, "non_blocking": False}
            return {id(args[0]): func(args[0], **kwargs | on_host)}
        if not self._is_on_device(given[0]):
            return {}
        if func is aten.copy_.default:
            return {id(args[1]): args[1].to(args[0].dtype, copy=True)}
        is_indexing = func.overloadpacket in _INDEXING and not is_masked_fill(func, args)
        return {id(each): each.clone() for each in sources if is_indexing}

    def _upload(self, host: Host, staged: Tensor, device: torch.device) -> Tensor:
        source = _bytes_of(staged)
        host.note_scalars(source.tobytes)
        with self._observer.operator("upload", [], [], True) as allocated:
            shape, strides = staged.shape, staged.stride()
            allocated.append(torch.empty_strided(shape, strides, dtype=staged.dtype, device=device))
            host.upload(source, allocated[0])
        return allocated[0]  # type: ignore[no-any-return]


def _check_deviations(host: Host, deviations: Tensor) -> None:
    if deviations.numel() and not deviations.is_complex():
        host.read(ITEM, Tensor.item, (deviations.min().ge(0),), {})


def _normal(mean: Any, deviations: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """The steps of PyTorch's own kernel, whose check reads the device where no mode can see it."""
    if deviations.numel() and not deviations.min().ge(0):
        raise RuntimeError("normal expects all elements of std >= 0.0")
    like = mean if isinstance(mean, Tensor) else deviations
    noise = like.new_empty(np.broadcast_shapes(like.shape, deviations.shape))  # torch's loads SymPy
    return noise.normal_(generator=generator).mul_(deviations).add_(mean)


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _bytes_of(staged: Tensor) -> np.ndarray[Any, Any]:
    layout = layout_of(staged)
    return layout.of_bytes(layout.extent, 0).host_view(staged.untyped_storage())
