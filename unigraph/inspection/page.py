"""The viewer: one HTML file that fetches nothing."""

from __future__ import annotations

import base64
import hashlib
import html
import json
from importlib import resources
from string import Template

from unigraph.inspection.description import Description, entries, in_order
from unigraph.inspection.names import short_name
from unigraph.inspection.saved import record_of
from unigraph.inspection.summary import headlines

_SCRIPTS = ("layout.js", "canvas.js", "panel.js", "main.js")


def _asset(name: str) -> str:
    return (resources.files(__package__) / "viewer" / name).read_text(encoding="utf-8")


def to_html(description: Description) -> str:
    names: dict[str, int] = {}
    nodes = [
        record_of(node) | {"name": names.setdefault(node.name, len(names))}
        for node in description.nodes
    ]
    edges = [*description.edges, *entries(description)]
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
