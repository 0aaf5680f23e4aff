"""The viewer: one HTML file that fetches nothing."""

from __future__ import annotations

import base64
import hashlib
import html
import json
from importlib import resources
from string import Template

from unigraph.inspection.blocks import critical_chains, nesting_of
from unigraph.inspection.description import Description
from unigraph.inspection.names import short_name
from unigraph.inspection.saved import record_of
from unigraph.inspection.summary import headlines

_SCRIPTS = (
    "common.js",
    "graph.js",
    "repeats.js",
    "grid.js",
    "routes.js",
    "layout.js",
    "blocks.js",
    "drawing.js",
    "canvas.js",
    "gestures.js",
    "colours.js",
    "facts.js",
    "details.js",
    "table.js",
    "search.js",
    "viewer.js",
    "keys.js",
    "main.js",
)


def _asset(name: str) -> str:
    return (resources.files(__package__) / "viewer" / name).read_text(encoding="utf-8")


def to_html(description: Description) -> str:
    names: dict[str, int] = {}
    nodes = [
        record_of(node) | {"name": names.setdefault(node.name, len(names))}
        for node in description.nodes
    ]
    nesting = nesting_of(description)
    data = {
        "title": description.title,
        "headlines": headlines(description),
        "names": [(name, short_name(name)) for name in names],
        "nodes": nodes,
        "edges": description.edges,
        "top": nesting.top,
        "blocks": nesting.blocks,
        "loopParts": {at: part[:2] for at, part in nesting.loop_parts.items()},
        "critical": critical_chains(description, nesting),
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
