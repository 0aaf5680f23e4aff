"""A listing: the public calls and the arithmetic of one run, with what each gave."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from unigraph.location import Location


@dataclass(eq=False, slots=True)
class Value:
    """An array, a changing number or a container, which is an argument or a line's result."""

    number: int
    is_steady: bool = False
    """Whether it is an array on the device that has had one layout in every run."""
    form: Hashable = None
    """That layout. See `Semantics.form_of`."""
    blank: Callable[[], Any] | None = None
    """Allocates an array with that layout, if this one has its memory to itself."""
    conform: Callable[[Any], Any] | None = None
    """Gives an array of that layout the very strides that this one had."""
    is_argument: bool = False
    source: Value | None = None
    """The value whose memory it is a view of."""
    is_old: bool = False
    """Whether its memory is from before the call."""
    is_written: bool = False
    """Whether a line writes its memory in place. Only a root says so."""

    @property
    def root(self) -> Value:
        return self.source.root if self.source else self


class Same(NamedTuple):
    """A result that is one of the line's own operands, as `contiguous` often gives."""

    operand: Any


class Expected(NamedTuple):
    """A result that every replay has to get."""

    value: Any


Result = Value | Same | Expected


@dataclass(eq=False, slots=True)
class Line:
    """One call. Its arguments are values and constants, in tuples, lists and slices."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Result | list[Result]
    """A list stands for a sequence of that length."""
    is_question: bool = False
    """Whether it does no work on the device, and so may be made earlier than it was."""
    is_ungraphable: bool = False
    """Whether it reads the device, uploads to it, or uses older memory that the call writes."""
    modes: Hashable = None
    """The framework's local modes, unless they are those in which the call began."""
    writes: list[Value] = field(default_factory=list)
    """The roots that it writes in place."""
    saves: list[Any] = field(default_factory=list)
    """The older arrays that have to be saved before it writes them."""
    where: Location | None = None
    """The model's line, if there is a reason why it might run outside the graph."""
    operands: list[Value] = field(init=False)

    def __post_init__(self) -> None:
        self.operands = list(dict.fromkeys(values_in((*self.args, *self.kwargs.values()))))

    @property
    def name(self) -> str:
        return name_of(self.function)

    @property
    def results(self) -> list[Result]:
        return self.result if type(self.result) is list else [self.result]  # type: ignore[list-item]

    @property
    def targets(self) -> list[Value]:
        return [each for each in self.results if type(each) is Value]


class Listing(NamedTuple):
    """One run of the function, as the lines that lead from its arguments to its result."""

    arguments: list[Value]
    """One for each of `Arguments.parts`."""
    lines: list[Line]
    outcome: list[Any]
    """The values and constants that `finish` takes."""
    finish: Callable[[list[Any]], Any]
    """Makes the call's changes to its arguments' containers, and returns its result."""


def name_of(function: Any) -> str:
    """Return the name of a public call, or of the property that it gets or sets."""
    is_property = getattr(function, "__name__", None) in ("__get__", "__set__")
    named = function.__self__ if is_property else function
    return str(getattr(named, "__name__", named))


def values_in(template: Any) -> Iterator[Value]:
    kind = type(template)
    if kind is Value:
        yield template
    elif kind is tuple or kind is list:
        for each in template:
            yield from values_in(each)
    elif kind is slice:
        yield from values_in((template.start, template.stop, template.step))
