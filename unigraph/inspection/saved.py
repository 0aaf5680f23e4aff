"""Graphs as JSON. docs/graph-format.md is the schema; every later release must read version 1."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from unigraph.inspection.description import Description, NodeInfo, Profile, in_order
from unigraph.inspection.names import printable

FORMAT, VERSION = "unigraph", 1
MOST_BYTES = 256 << 20
MOST_DEPTH = 64


class _Malformed(Exception):
    pass


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


_Rule = tuple[Callable[[Any], bool], str]
_TEXT: _Rule = (lambda value: type(value) is str, "a string")
_COUNT: _Rule = (_is_count, "a whole number from 0")
_TIME: _Rule = (lambda value: type(value) in (int, float) and 0 <= value < 1e18, "a time from 0")
_SIZES: _Rule = (
    lambda value: type(value) is list and len(value) == 3 and all(map(_is_count, value)),
    "three whole numbers",
)
_NODE = {
    **dict.fromkeys(("kind", "name", "operator", "file"), _TEXT),
    **dict.fromkeys(("grid", "block"), _SIZES),
    **dict.fromkeys(("shared_bytes", "nbytes", "segment", "line", "parent", "body"), _COUNT),
    "time_us": _TIME,
}
_PROFILE = {"replays": _COUNT, "ideal_us": _TIME, "opaque_nodes": _COUNT}
_FIELDS = [each.name for each in dataclasses.fields(NodeInfo)]


def record_of(node: NodeInfo) -> dict[str, Any]:
    return {name: value for name in _FIELDS if (value := getattr(node, name)) is not None}


def to_json(description: Description) -> str:
    """One node a line, so that two dumps can be compared with diff."""
    encode = json.JSONEncoder(ensure_ascii=False).encode
    head: dict[str, Any] = {"format": FORMAT, "version": VERSION, "title": description.title}
    if description.profile:
        head["profile"] = dataclasses.asdict(description.profile)
    nodes = ",\n".join(encode(record_of(node)) for node in description.nodes)
    edges = encode(description.edges)
    return f'{encode(head)[:-1]},\n"nodes": [\n{nodes}\n],\n"edges": {edges}}}\n'


def load(path: str | os.PathLike[str]) -> Description:
    file = Path(path).expanduser()
    try:
        return _description(_document(file))
    except _Malformed as error:
        raise ValueError(printable(f"Cannot read {file}: {error}.")) from None


def _document(file: Path) -> Any:
    too_large = _Malformed(f"it is over {MOST_BYTES >> 20} MiB. Dump a smaller graph")
    if file.stat().st_size > MOST_BYTES:
        raise too_large
    with file.open("rb") as opened:
        data = opened.read(MOST_BYTES + 1)  # a pipe has no size
    if len(data) > MOST_BYTES:
        raise too_large
    try:
        return json.loads(data)
    except RecursionError:
        raise _Malformed("it is nested too deeply to be a graph. Dump it again") from None
    except ValueError as error:
        raise _Malformed(
            f"it is cut short, or not JSON ({error}). Dump it to .json again"
        ) from None


def _description(document: Any) -> Description:
    if type(document) is not dict or document.get("format") != FORMAT:
        raise _Malformed("it is not a unigraph dump. Write one with debug_dump('graph.json')")
    version = _checked(document, {"version": _COUNT}, ["version"], "the file")["version"]
    if version != VERSION:
        raise _Malformed(f"its format version is {version}, not {VERSION}. Upgrade unigraph")
    lists: _Rule = (lambda value: type(value) is list, "a list")
    rules = {"title": _TEXT, "nodes": lists, "edges": lists}
    parts = _checked(document, rules, ["nodes", "edges"], "the file")
    nodes = tuple(_node(record, at) for at, record in enumerate(parts.pop("nodes")))
    _check_nesting(nodes)
    edges = tuple(_edge(pair, at, nodes) for at, pair in enumerate(parts.pop("edges")))
    if len(in_order(len(nodes), edges)) < len(nodes):
        raise _Malformed("its edges form a cycle, which no graph has. Dump it again")
    if document.get("profile") is not None:
        parts["profile"] = Profile(**_checked(document["profile"], _PROFILE, _PROFILE, "profile"))
    return Description(nodes, edges, **parts)


def _checked(record: Any, rules: dict[str, _Rule], required: Any, where: str) -> dict[str, Any]:
    """The keys that have rules. Others are ignored, and null counts as absent."""
    if type(record) is not dict:
        raise _Malformed(f"{where} is not an object. Dump it again")
    found = {key: value for key, value in record.items() if key in rules and value is not None}
    for key in required:
        if key not in found:
            raise _Malformed(f"{where} has no {key!r}. Dump it again")
    for key, value in found.items():
        is_valid, wanted = rules[key]
        if not is_valid(value):
            raise _Malformed(f"{key!r} in {where} is not {wanted}. Dump it again")
    return found


def _node(record: Any, at: int) -> NodeInfo:
    found = _checked(record, _NODE, ["kind"], f"node {at}")
    found.update({key: tuple(found[key]) for key in ("grid", "block") if key in found})
    return NodeInfo(**found)


def _check_nesting(nodes: tuple[NodeInfo, ...]) -> None:
    depths: list[int] = []
    for at, node in enumerate(nodes):
        if node.parent is not None and node.parent >= at:
            raise _Malformed(f"node {at} does not come after its parent. Dump it again")
        depths.append(0 if node.parent is None else depths[node.parent] + 1)
        if depths[-1] > MOST_DEPTH:
            raise _Malformed(f"its graphs are nested over {MOST_DEPTH} deep. Dump an inner one")


def _edge(pair: Any, at: int, nodes: tuple[NodeInfo, ...]) -> tuple[int, int]:
    is_pair = type(pair) is list and len(pair) == 2
    if not (is_pair and all(_is_count(end) and end < len(nodes) for end in pair)):
        raise _Malformed(f"edge {at} is not a pair of node indices. Dump it again")
    if nodes[pair[0]].parent != nodes[pair[1]].parent:
        raise _Malformed(f"edge {at} joins two different graphs. Dump it again")
    return pair[0], pair[1]
