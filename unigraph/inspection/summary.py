"""A graph in a few lines of text."""

from __future__ import annotations

from collections import Counter, defaultdict

from unigraph.inspection.description import Description
from unigraph.inspection.names import printable, short_name

_ROWS, _WIDTH = 10, 76


def headlines(description: Description) -> list[str]:
    nodes, profile = description.nodes, description.profile
    kinds = ", ".join(f"{n:,} {kind}" for kind, n in Counter(n.kind for n in nodes).most_common())
    lines = [f"{len(nodes):,} nodes{f' ({kinds})' * bool(kinds)}, {len(description.edges):,} edges"]
    path = f"Critical path: {len(description.critical_path):,} nodes"
    if profile is None:
        return [*lines, path]
    lines += [
        f"GPU time: {description.total_us:,.1f} us, from {profile.replays} replays of the graph",
        f"{path}, {description.critical_path_us:,.1f} us",
        f"Parallel branches could gain up to {description.parallel_gain:.2f}x",
    ]
    if profile.opaque_nodes:
        lines[-1] += f", or more: what {profile.opaque_nodes:,} nodes use is not known"
    return lines


def summarise(description: Description) -> str:
    groups: defaultdict[str, list[float]] = defaultdict(list)
    for node in description.nodes:
        name = short_name(node.name) if node.kind == "kernel" else f"{node.kind} {node.name}"
        groups[name].append(node.time_us or 0)
    rows = sorted(groups.items(), key=lambda row: (-sum(row[1]), -len(row[1])))
    is_timed = description.profile is not None
    lines = [description.title, *headlines(description)]
    lines += ["", f"{'Count':>7}{'us'.rjust(11) * is_timed}  Node"] * bool(rows)
    for name, times in rows[:_ROWS]:
        lines.append(
            f"{len(times):7,}{f'{sum(times):11,.1f}' * is_timed}  {name[:_WIDTH].rstrip()}"
        )
    if len(rows) > _ROWS:
        lines.append(f"{'':9}and {len(rows) - _ROWS:,} more")
    return "\n".join(map(printable, lines))
