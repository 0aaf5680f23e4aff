"""Turns a partition into Python functions. Constants are passed by name, never as text."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from unigraph.backend import Semantics
from unigraph.capture.eager_calls import eager
from unigraph.runner.replay.breaks import ListedStep
from unigraph.runner.signature.placement import Placement
from unigraph.runner.sizes.listing import Expected, Line, Listing, Result, Same, Value, values_in
from unigraph.runner.sizes.partition import Partition, Step
from unigraph.runner.sizes.writes import Undo
from unigraph.values import same


class Miss(BaseException):
    """A check of a listing has failed. It is no `Exception`, which a replay would hand on."""


class _Step(ListedStep):
    """A step's function, behind an object of unigraph's own, which no walk looks into.

    It reaches only the frame and constants, and a walk of those for each step would be slow.
    """

    __slots__ = ("__qualname__", "_function")

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self.__qualname__ = function, getattr(function, "__name__", "head")

    def __call__(self, *given: Any) -> Any:
        try:
            return self._function(*given)
        except Exception as error:  # the eager call that follows raises it again
            raise Miss from error


class Functions(NamedTuple):
    """A listing's code. One call is `tail(*body(*head(*parts)))`."""

    head: Callable[..., Any]
    body: Callable[..., Any]
    tail: Callable[..., Any]
    frame: dict[int, Any]
    """The values that one step leaves for a later one, by number. They are never copied."""
    undo: Undo
    """What the steps have saved, in the call that is running."""


class _Part(NamedTuple):
    """The lines of one function, and the values that it takes from elsewhere."""

    lines: Sequence[Line]
    made: list[Value]
    taken: list[Value]


def _part(lines: Sequence[Line], given: Iterable[Value] = (), kept: Iterable[Value] = ()) -> _Part:
    made = dict.fromkeys((*given, *(each for line in lines for each in line.targets)))
    used = dict.fromkeys((*(each for line in lines for each in line.operands), *kept))
    return _Part(lines, list(made), [each for each in used if each not in made])


def functions_of(listing: Listing, partition: Partition, place: Placement) -> Functions:
    semantics, undo = place.backend.semantics, Undo(place)
    frame: dict[int, Any] = {}
    returned = {each.root for each in values_in(listing.outcome)}
    steps = _Module(semantics, {"frame": frame, "save": undo.save}, returned, is_steady=False)
    graph = _Module(semantics, {}, returned, partition.is_steady)
    inside, between = partition.inside, [each for each in partition.body if type(each) is Step]
    head = _part(partition.head.lines, given=listing.arguments)
    tail = _part(partition.tail.lines, kept=values_in(listing.outcome))
    parts = [head, *(_part(each.lines) for each in between), tail]
    last_load = {each: at for at, part in enumerate(parts) for each in part.taken}
    wanted = {each for each in last_load if each in inside}
    wanted.update(e for line in partition.body if type(line) is Line for e in line.operands)
    modes = {each: line.modes for line in listing.lines for each in line.targets}
    taken = [[each for each in part.taken if each in inside] for part in parts]
    handed = [[each for each in part.made if each in wanted] for part in parts]

    for at, part in enumerate(parts):
        loads = {each: last_load[each] == at for each in part.taken if each not in inside}
        stores = [e for e in part.made if last_load.get(e, -1) > at and e not in inside]
        steady = [e for e in part.made if e.is_steady and (e in wanted or e.is_argument)]
        checked = steady if partition.is_steady else ()
        given, copies = taken[at], []
        result: Any = (listing.outcome,)
        if part is head:
            given, result = listing.arguments, tuple(handed[at])
        elif part is not tail:  # it fills the graph's buffers, which is quicker than to return
            pairs = [(Value(~each.number), each) for each in handed[at]]
            copies = [_copy(semantics, buffer, each, modes[each]) for buffer, each in pairs]
            given, result = [*given, *(buffer for buffer, _ in pairs)], None
        steps.add_step(f"step_{at}", given, loads, part.lines, checked, stores, copies, result)
    first, *others, last = map(_Step, steps.compiled().values())

    lines, calls = [], iter(enumerate(others, 1))
    for each in partition.body:
        if isinstance(each, Line):
            lines.append(each)
            continue
        at, step = next(calls)
        lines += (Line(e.blank, (), {}, e, modes=modes[e]) for e in handed[at] if e.blank)
        lines.append(Line(eager(step), (*taken[at], *handed[at]), {}, Expected(None)))
    graph.add_function(
        "body", handed[0], graph.statements(lines, taken[-1], handed[0]), (*taken[-1],)
    )
    if partition.is_steady:
        first = _Step(partial(_conformed, first, [each.conform for each in handed[0]]))
    return Functions(first, graph.compiled()["body"], last, frame, undo)


def _conformed(head: _Step, conformers: list[Any], *parts: Any) -> tuple[Any, ...]:
    """Give the graph one signature, though a stride varies on an axis of length 1."""
    return tuple(map(operator.call, conformers, head(*parts)))


def _copy(semantics: Semantics, buffer: Value, array: Value, modes: Hashable) -> Line:
    return Line(semantics.fill, (buffer, array), {}, Same(buffer), modes=modes, writes=[buffer])


class _Module:
    """The text of some functions, and their globals."""

    def __init__(
        self,
        semantics: Semantics,
        names: dict[str, Any],
        returned: set[Value],
        is_steady: bool,
    ) -> None:
        self._text: list[str] = []
        self._names: dict[int, str] = {}
        self._namespace: dict[str, Any] = {"__name__": "listing", "Miss": Miss, **names}
        self._namespace |= {"under": semantics.under}
        self._namespace |= {"same": same, "memory_of": semantics.memory_of}
        self._semantics, self._returned, self._is_steady = semantics, returned, is_steady

    def compiled(self) -> dict[str, Any]:
        """Return the functions by name. Their globals do not hold them, which would be a cycle."""
        functions: dict[str, Any] = {}
        exec(compile("\n".join(self._text), "<listing>", "exec"), self._namespace, functions)
        return functions

    def add_function(
        self, name: str, given: Sequence[Value], statements: Iterable[str], result: Any
    ) -> None:
        self._text.append(f"def {name}({self._listed(given)}):")
        self._text += (f"    {each}" for each in (*statements, f"return {self._code(result)}"))

    def add_step(
        self,
        name: str,
        given: Sequence[Value],
        loads: dict[Value, bool],
        lines: Sequence[Line],
        checked: Collection[Value],
        stores: Sequence[Value],
        copies: Sequence[Line],
        result: Any,
    ) -> None:
        """Add a function that runs outside graphs. `loads` says of each whether it is the last."""
        code = self._code
        text = [
            f"{code(each)} = frame{f'.pop({each.number})' if is_last else f'[{each.number}]'}"
            for each, is_last in loads.items()
        ]
        text += (self._form_check(each) for each in checked if each.is_argument)
        kept = (*stores, *values_in(result), *(e for line in copies for e in line.operands))
        text += self.statements(lines, kept, loads, set(checked))
        text += self.statements(copies, (), ())
        text += (f"frame[{each.number}] = {code(each)}" for each in stores)
        self.add_function(name, given, text, result)

    def statements(
        self,
        lines: Sequence[Line],
        kept: Iterable[Value],
        given: Iterable[Value],
        checked: Collection[Value] = (),
    ) -> list[str]:
        """Return the lines as text. Each value but the `kept` ones is dropped at its last use.

        The `checked` ones are tested as soon as they are made, and so ahead of any later write.
        """
        last = {each: line for line in lines for each in (*line.operands, *line.targets)}
        own = {*given, *(each for line in lines for each in line.targets)}.difference(kept)
        text = []
        for modes, run in groupby(lines, lambda line: line.modes):
            text += [f"with under({self._constant(modes)}):"] if modes else []
            for line in run:
                ended = [e for e in (*line.operands, *line.targets) if e in own and last[e] is line]
                dropped = [f"del {self._listed(ended)}"] if ended else []
                checks = [self._form_check(each) for each in line.targets if each in checked]
                statements = (*self._statements_of(line), *checks, *dropped)
                text += ("    " * bool(modes) + each for each in statements)
        return text

    def _form_check(self, value: Value) -> str:
        test = self._constant(self._semantics.form_test(value.form))
        return f"if not {test}({self._code(value)}): raise Miss"

    def _statements_of(self, line: Line) -> list[str]:
        keywords = (f"{name}={self._code(each)}" for name, each in line.kwargs.items())
        given = ", ".join((*map(self._code, line.args), *keywords))
        names = [
            self._code(e) if type(e) is Value else f"t{at}" for at, e in enumerate(line.results)
        ]
        target = f"[{', '.join(names)}]" if type(line.result) is list else names[0]
        text = [f"save({self._listed(line.saves)})"] if line.saves else []
        text.append(f"{target} = {self._constant(line.function)}({given})")
        for name, result in zip(names, line.results, strict=True):
            if failure := self._failure(name, result, line):
                text.append(f"if {failure}: raise Miss")
            text += [f"del {name}"] * (type(result) is Same)
        return text

    def _failure(self, name: str, result: Result, line: Line) -> str | None:
        """Return a test of whether a result is not as it was listed, if it could be."""
        if isinstance(result, Same):
            return None if line.writes else f"{name} is not {self._code(result.operand)}"
        if isinstance(result, Value):
            return self._aliasing(name, result, line)
        value = result.value
        if value is None or type(value) is bool:
            return f"{name} is not {value}"
        if type(value) is int:
            return f"{name} != {value}"
        if type(value) is list:
            return f"repr({name}) != {self._constant(repr(value))}"
        return f"not same({name}, {self._constant(value)})"

    def _aliasing(self, name: str, copy: Value, line: Line) -> str | None:
        """Return a test of whether a copy has become a view, as `reshape` may at another size.

        That matters only if either array is written in place, or the caller gets the copy.
        """
        if self._is_steady or not copy.form or copy.source or copy.is_old:
            return None
        is_seen, tests = copy.is_written or copy in self._returned or line.is_ungraphable, []
        for given in (*line.args, *line.kwargs.values()):
            is_value = type(given) is Value
            is_array = given.form if is_value else self._semantics.form_of(given)
            if is_array and (is_seen or (is_value and given.root.is_written)):
                tests.append(f"memory_of({name}) == memory_of({self._code(given)})")
        return " or ".join(tests)

    def _listed(self, items: Iterable[Any]) -> str:
        return "".join(f"{self._code(each)}, " for each in items)

    def _code(self, template: Any) -> str:
        kind = type(template)
        if kind is Value:
            return f"v{template.number}" if template.number >= 0 else f"b{~template.number}"
        if kind is int or kind is bool or template is None:
            return repr(template)
        if kind is list or (kind is tuple and not all(type(each) is int for each in template)):
            return ("[{}]" if kind is list else "({})").format(self._listed(template))
        if kind is slice and any(values_in(template)):
            return f"slice({self._listed((template.start, template.stop, template.step))})"
        return f"({self._listed(template)})" if kind is tuple else self._constant(template)

    def _constant(self, value: Any) -> str:
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self._namespace[name] = value
        return name
