"""A graph in a few lines of text."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby

from unigraph.inspection.blocks import Body, nesting_of
from unigraph.inspection.description import Description, NodeInfo
from unigraph.inspection.names import printable, short_name
from unigraph.inspection.rounds import WHY_COPIED

_ROWS, _WIDTH, _ENDING = 10, 76, 16
_OUTLINE_ROWS = 40


def headlines(description: Description) -> list[str]:
    nodes, profile = description.nodes, description.profile
    kinds = ", ".join(f"{n:,} {kind}" for kind, n in Counter(n.kind for n in nodes).most_common())
    lines = [f"{len(nodes):,} nodes{f' ({kinds})' * bool(kinds)}, {len(description.edges):,} edges"]
    path = f"Critical path: {len(description.critical_path):,} nodes"
    if any(node.parent is not None for node in nodes):
        path += " (a block counts as one)"
    notes = [WHY_COPIED] if nesting_of(description).loop_parts else []
    if profile is None:
        return [*lines, path, *notes]
    lines += [
        f"GPU time: {description.total_us:,.1f} us, from {profile.replays} replays of the graph",
        f"{path}, {description.critical_path_us:,.1f} us",
        f"Parallel branches could gain up to {description.parallel_gain:.2f}x",
    ]
    if profile.opaque_nodes:
        lines[-1] += f", or more: what {profile.opaque_nodes:,} nodes use is not known"
    return [*lines, *notes]


def summarise(description: Description) -> str:
    groups: defaultdict[str, list[float]] = defaultdict(list)
    full_names: defaultdict[str, set[str]] = defaultdict(set)
    for node in description.nodes:
        groups[_name(node)].append(node.time_us or 0)
        full_names[_name(node)].add(node.name)
    rows = sorted(groups.items(), key=lambda row: (-sum(row[1]), -len(row[1])))
    is_timed = description.profile is not None
    lines = [description.title, *headlines(description)]
    lines += ["", f"{'Count':>7}{'us'.rjust(11) * is_timed}  Node"] * bool(rows)
    for name, times in rows[:_ROWS]:
        count = len(full_names[name])
        variants = f" [{count:,} variants]" if count > 1 else ""
        shown = _shortened(name, _WIDTH - len(variants)) + variants
        lines.append(f"{len(times):7,}{f'{sum(times):11,.1f}' * is_timed}  {shown}".rstrip())
    if len(rows) > _ROWS:
        lines.append(f"{'':9}and {len(rows) - _ROWS:,} more")
    top, blocks, _ = nesting_of(description)
    if blocks:
        outline = list(_outline(description.nodes, blocks, top))
        lines += ["", *outline[:_OUTLINE_ROWS]]
        if len(outline) > _OUTLINE_ROWS:
            lines.append(f"and {len(outline) - _OUTLINE_ROWS:,} more lines")
    return "\n".join(map(printable, lines))


def _name(node: NodeInfo) -> str:
    return short_name(node.name) if node.kind == "kernel" else f"{node.kind} {node.name}".rstrip()


def _shortened(name: str, width: int) -> str:
    """Cut a long name in the middle, since library kernels differ in their last letters."""
    return name if len(name) <= width else f"{name[: width - _ENDING - 3]}...{name[-_ENDING:]}"


def _outline(
    nodes: tuple[NodeInfo, ...], blocks: dict[int, list[Body]], members: list[int]
) -> Iterator[str]:
    """A frame for each body, and one line for the nodes between two blocks."""
    for is_block, run in groupby(members, blocks.__contains__):
        if not is_block:
            yield _run_of([nodes[at] for at in run])
            continue
        for at in run:
            node = nodes[at]
            where = f", {os.path.basename(node.file)}:{node.line or '?'}" if node.file else ""
            for number, body in enumerate(blocks[at]):
                yield f"+- {body.label}" + f"  ({_name(node)}, node {at}{where})" * (number == 0)
                inside = _outline(nodes, blocks, body.members) if body.members else ["empty"]
                yield from (f"|  {line}" for line in inside)
            yield "+-"


def _run_of(nodes: list[NodeInfo]) -> str:
    names = ", ".join(dict.fromkeys(map(_name, nodes)))
    line = f"{len(nodes):,} nodes: {names}" if len(nodes) > 1 else names
    return line if len(line) <= _WIDTH else f"{line[: _WIDTH - 3]}..."
