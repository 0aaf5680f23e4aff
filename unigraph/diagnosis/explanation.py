"""What `explain` found, as data, as text and as a notebook's HTML."""

from __future__ import annotations

import html
import linecache
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from unigraph.inspection.names import printable

_WIDTH, _MOST_FROZEN = 100, 20


@dataclass(frozen=True)
class Finding:
    reason: str
    file: str | None
    line: int | None
    remedy: str = ""
    inner: tuple[str, int] | None = None
    """The file and line in a library that the user's line leads to."""


@dataclass(frozen=True, repr=False)
class Explanation:
    name: str
    blockers: tuple[Finding, ...]
    writes: Mapping[str, tuple[Finding, ...]]
    """For each argument that is written, what writes it."""
    frozen: Mapping[str, object]
    """The plain values that a graph would hold. `graphed` captures again when one changes."""
    advice: tuple[str, ...] = ()
    """With blockers: what the optimizers and the like within reach need in any case."""
    costs: tuple[Finding, ...] = ()
    """What a replay handles at a price, such as a wait for the device."""
    trace: str = ""
    """What a replay would do, with a line for each op. Empty if the call gets no graph."""
    parts: Mapping[str, str] = field(default_factory=dict)
    """With blockers: whether each module that it calls replays, or else why not, by path."""

    def __repr__(self) -> str:
        lines = [self._headline()]
        for title, findings in (("", self.blockers), ("At a price:", self.costs)):
            lines += ["", title] if title and findings else []
            for number, each in enumerate(findings, 1):
                lines += ["", *_wrapped(each.reason, f"{number}. ")]
                lines += (f"   {part}" for part in _place(each))
                lines += _wrapped(f"Remedy: {each.remedy}", "   ") if each.remedy else ()
        for title, rows in self._lists():
            lines += ["", f"{title}:", *(f"   {name}  {text}" for name, text in rows)]
        return "\n".join(map(printable, lines))

    def _repr_html_(self) -> str:
        escape = html.escape
        parts = [f"<p><b>{escape(self._headline())}</b></p>", _html_list(self.blockers)]
        parts += ["<p><b>At a price</b></p>", _html_list(self.costs)] if self.costs else []
        for title, rows in self._lists():
            items = (f"<li><code>{escape(name)}</code> {escape(text)}</li>" for name, text in rows)
            parts.append(f"<p><b>{title}</b></p><ul>{''.join(items)}</ul>")
        return "".join(parts)

    def _headline(self) -> str:
        count = len(self.blockers)
        if not count:
            return f"{self.name} can be graphed."
        return f"{self.name} cannot be graphed: {count} blocker{'s' * (count > 1)}."

    def _lists(self) -> Iterator[tuple[str, list[tuple[str, str]]]]:
        if self.parts:
            yield "Its parts", list(self.parts.items())
        if self.advice:
            yield "Also", [("-", f"{each}.") for each in self.advice]
        if self.writes:
            yield (
                "Arguments that it writes",
                [
                    (name, each.reason + (f", at {each.file}:{each.line}" if each.file else ""))
                    for name, findings in self.writes.items()
                    for each in findings
                ],
            )
        if self.frozen:
            rows = [(name, f"= {value!r}"[:60]) for name, value in self.frozen.items()]
            more = [("...", f"and {len(rows) - _MOST_FROZEN} more")] * (len(rows) > _MOST_FROZEN)
            yield "Values that a graph freezes", rows[:_MOST_FROZEN] + more


def _wrapped(text: str, prefix: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent=prefix, subsequent_indent="   ")


def _html_list(findings: Sequence[Finding]) -> str:
    rows = ((each.reason, "\n".join(_place(each)), each.remedy) for each in findings)
    items = ("<li>{}<pre>{}</pre><i>{}</i></li>".format(*map(html.escape, row)) for row in rows)
    return f"<ol>{''.join(items)}</ol>"


def _place(finding: Finding) -> list[str]:
    lines = []
    for file, line in filter(None, ((finding.file, finding.line), finding.inner)):
        if file and line:
            source = linecache.getline(file, line).strip()
            lines += [f"{file}:{line}", *[f"  {source}"] * bool(source)]
    return lines
