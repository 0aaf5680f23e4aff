"""The viewer: one HTML file that fetches nothing."""

from __future__ import annotations

import base64
import hashlib
import html
import json
from collections import defaultdict
from importlib import resources
from string import Template

from unigraph.inspection.description import Description, entries, in_order
from unigraph.inspection.names import short_name
from unigraph.inspection.saved import record_of
from unigraph.inspection.summary import headlines

_SCRIPTS = (
    "common.js",
    "repeats.js",
    "grid.js",
    "routes.js",
    "layout.js",
    "drawing.js",
    "canvas.js",
    "gestures.js",
    "colours.js",
    "details.js",
    "table.js",
    "search.js",
    "viewer.js",
    "main.js",
)


def _asset(name: str) -> str:
    return (resources.files(__package__) / "viewer" / name).read_text(encoding="utf-8")


def _exits(description: Description) -> list[tuple[int, int]]:
    """From the last nodes inside a parent to what follows it, which is then drawn below them."""
    followers: defaultdict[int, list[int]] = defaultdict(list)
    for earlier, later in description.edges:
        followers[earlier].append(later)
    exits = []
    for at, node in enumerate(description.nodes):
        if node.parent is not None and not followers[at]:
            followers[at] = followers[node.parent]
            exits += [(at, later) for later in followers[at]]
    return exits


def to_html(description: Description) -> str:
    names: dict[str, int] = {}
    nodes = [
        record_of(node) | {"name": names.setdefault(node.name, len(names))}
        for node in description.nodes
    ]
    edges = [*description.edges, *entries(description), *_exits(description)]
    data = {
        "title": description.title,
        "headlines": headlines(description),
        "names": [(name, short_name(name)) for name in names],
        "nodes": nodes,
        "edges": edges,
        "order": in_order(len(nodes), edges),
        "critical": description.critical_path,
        "isTimed": description.profile is not None,
    }
    script = "".join(map(_asset, _SCRIPTS))
    return Template(_asset("page.html")).substitute(
        title=html.escape(description.title),
        style=_asset("style.css"),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
