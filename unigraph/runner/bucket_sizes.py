"""`Buckets`: the few sizes that calls are padded to, so that a few graphs serve them all."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping


class Buckets:
    """Pad axis `dim` of the arguments `args` with `fill`, up to the next of `sizes`.

    By default every array that is not static and has that axis is padded. `fill` may map
    argument names to values. `masked` says that the padding adds nothing to gradients.
    """

    def __init__(
        self,
        sizes: Iterable[int],
        dim: int = 0,
        args: str | Iterable[str] | None = None,
        fill: float | Mapping[str, float] = 0,
        masked: bool = False,
    ) -> None:
        given = list(sizes) if isinstance(sizes, Iterable) else []
        if not given or not all(_is_integer(size) and size > 0 for size in given):
            raise ValueError(
                f"The bucket sizes are {sizes!r}. Give positive integers, as in [1, 2, 4]."
            )
        if not _is_integer(dim):
            raise ValueError(f"dim is {dim!r}. Give the number of the axis to pad.")
        self.sizes = tuple(sorted(set(map(int, given))))
        self.dim, self.fill, self.masked = int(dim), fill, masked
        self.args = None if args is None else (args,) if isinstance(args, str) else tuple(args)
        if self.args == () or not all(isinstance(name, str) for name in named_arguments(self)):
            raise ValueError(f"args is {args!r}. Give the names of the arguments to pad.")
        values = fill.values() if isinstance(fill, Mapping) else [fill]
        if not all(isinstance(value, numbers.Number) for value in values):
            raise ValueError(f"fill is {fill!r}. Give a number, or one for each argument's name.")

    def __repr__(self) -> str:
        return f"Buckets({list(self.sizes)}, dim={self.dim}, args={self.args}, fill={self.fill})"


def named_arguments(buckets: Buckets) -> list[str]:
    return [*(buckets.args or ()), *(buckets.fill if isinstance(buckets.fill, Mapping) else ())]


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)
