"""`graphed`'s options, checked at the call that gives them."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable, Collection, MutableMapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NamedTuple

from unigraph import config
from unigraph.backend import Backend, Device, registry
from unigraph.capture import Pool
from unigraph.runner.bucket_sizes import Buckets, named_arguments
from unigraph.runner.policy import Policy

_FALLBACKS = ("warn", "raise", "silent")

OnVerify = Callable[[Any, Any, Any], object]


class Sharing(NamedTuple):
    """What the parts of one function have in common."""

    payer: Policy
    """The policy of the function that the user wrapped, whose budget pays for their attempts."""
    pools: MutableMapping[tuple[Backend, Device], Pool]
    """The one on each device, for as long as a graph uses it."""
    is_first_free: bool = False
    """Whether this part's first graph is tried for at any cost."""
    place: Any = None
    """The `Placement` of the call that this part is in."""


@dataclass(kw_only=True)
class Given:
    """The options as a caller writes them. The docstring of `graphed` explains each."""

    warmup: int = 1
    outputs: Literal["owned", "borrowed"] = "owned"
    static: str | Collection[str] = ()
    split_ops: Any = ()
    buckets: Buckets | None = None
    max_graphs: int | None = None
    max_bytes: int | None = None
    fallback: Literal["warn", "raise", "silent"] | None = None
    verify: int = 0
    rtol: float | None = None
    atol: float | None = None
    on_verify: OnVerify | None = None
    optimize: bool | None = None
    pool: Pool | None = None
    mode: str | None = None
    backend: str | Backend | None = None


class Options(Given):
    """Checked, and each in one form."""

    static: frozenset[str]
    fallback: Any
    mode: Any
    sharing: Sharing | None = None
    """What a part shares with the other parts of its function. None for any other."""

    def __init__(self, /, **given: Any) -> None:
        known = [each.name for each in fields(Given)]
        for name in given:
            if name not in known:
                hint = config.nearest(name, known)
                raise ValueError(f"graphed has no option {name!r}.{hint} Use: {', '.join(known)}.")
        super().__init__(**given)
        self.verify = 1 if self.verify is True else 0 if self.verify is False else self.verify
        for name, least in (("warmup", 0), ("verify", 0), ("max_graphs", 1), ("max_bytes", 1)):
            value = getattr(self, name)
            is_count = isinstance(value, numbers.Integral) and not isinstance(value, bool)
            is_unset = name.startswith("max_") and value is None
            self._require(
                name, is_unset or (is_count and value >= least), f"an integer from {least}"
            )
        for name in ("rtol", "atol"):
            value = getattr(self, name)
            is_valid = value is None or (isinstance(value, numbers.Real) and float(value) >= 0)
            self._require(name, is_valid, "a number from 0")
        if self.fallback is None:
            setting = config.from_environment("UNIGRAPH_FALLBACK")
            self.fallback = config.choose(setting, "fallback", _FALLBACKS) if setting else "warn"
        self._require("fallback", self.fallback in _FALLBACKS, f"one of {_FALLBACKS}")
        self._require("outputs", self.outputs in ("owned", "borrowed"), "'owned' or 'borrowed'")
        self._require("buckets", isinstance(self.buckets, Buckets | None), "a ug.Buckets")
        self._require("optimize", isinstance(self.optimize, bool | None), "True, False or None")
        self._require("pool", isinstance(self.pool, Pool | None), "a ug.Pool")
        self._require("backend", isinstance(self.backend, str | Backend | None), "a backend's name")
        is_valid = self.on_verify is None or (callable(self.on_verify) and self.verify > 0)
        self._require("on_verify", is_valid, "a function, and verify=N with it")
        static = [self.static] if isinstance(self.static, str) else self.static
        is_valid = isinstance(static, list | tuple | set | frozenset)
        self._require("static", is_valid and all(type(n) is str for n in static), "argument names")
        self.static = frozenset(static)
        is_many = isinstance(self.split_ops, list | tuple | set | frozenset)
        self.split_ops = tuple(self.split_ops) if is_many else (self.split_ops,)
        is_valid = all(isinstance(each, str) or callable(each) for each in self.split_ops)
        self._require("split_ops", is_valid, "operators, or names such as 'ns::attention'")
        self.mode = config.capture_mode(self.mode)
        if isinstance(self.backend, str):
            registry.name_in(config.Setting(self.backend, "the backend argument"))

    def but(self, **changes: Any) -> Options:
        """Return these options, with some of them changed."""
        options = replace(self, **changes)
        options.sharing = self.sharing
        return options

    def new_policy(self, replays: Callable[[], int], parent: Policy | None = None) -> Policy:
        sharing = self.sharing
        policy = Policy(replays, parent=parent)
        policy.ignores_budget |= self.fallback == "raise"
        if sharing:
            policy.join(sharing.payer, sharing.is_first_free)
        return policy

    def new_pool(self, backend: Backend, device: int) -> Pool:
        """Return the pool for a first graph on a device."""
        if self.pool or not self.sharing:
            return self.pool or Pool(backend=backend, device=device)
        pools, key = self.sharing.pools, (backend, backend.device(device))
        return pools.get(key) or pools.setdefault(key, Pool(backend=backend, device=device))

    @property
    def may_trust(self) -> bool:
        """Whether `freeze()` ends the guards. A part's caller may itself change its state."""
        return self.sharing is None

    @property
    def may_borrow(self) -> bool:
        """Whether an argument may be a borrowed result, which lies in this function's pool."""
        return self.outputs == "borrowed" or self.pool is not None

    def _require(self, name: str, is_valid: bool, wanted: str) -> None:
        if not is_valid:
            raise ValueError(f"{name} is {getattr(self, name)!r}. Give {wanted}.")


class Parameters:
    """The names of a function's parameters, for the options that name arguments."""

    def __init__(self, function: Any, options: Options) -> None:
        try:
            signature = inspect.signature(getattr(function, "forward", function))
        except (TypeError, ValueError):
            signature = inspect.signature(lambda *args, **kwargs: None)
        self.signature = signature
        kinds = {each.kind: each.name for each in signature.parameters.values()}
        self._more = kinds.get(inspect.Parameter.VAR_POSITIONAL, "args")
        self._positional = [
            name for name, each in signature.parameters.items() if each.kind < each.VAR_POSITIONAL
        ]
        padded = set(named_arguments(options.buckets) if options.buckets else ())
        if both := padded & options.static:
            raise ValueError(f"{min(both)!r} is static, and cannot be padded. Leave it out of one.")
        if inspect.Parameter.VAR_KEYWORD not in kinds:
            for name in (padded | options.static) - set(signature.parameters):
                raise ValueError(
                    f"The function has no argument {name!r}."
                    f"{config.nearest(name, signature.parameters)} It takes {signature}."
                )

    def names(self, count: int) -> list[str]:
        """The parameter that each of `count` positional arguments goes to."""
        return self._positional[:count] + [self._more] * (count - len(self._positional))
