"""Tells `doctor` what the proofs of fusion rules have found on this machine. It proves nothing."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from unigraph.errors import UnigraphError
from unigraph.fusion import verdicts


def report(versions: Mapping[str, str | None], cards: Collection[str]) -> dict[str, Any]:
    """Returns the verdicts that hold for the frameworks' installed `versions`, on these cards."""
    try:
        found = sorted(
            (setting.library, verdict.rule, setting.card, verdict.evidence)
            for setting, verdict in verdicts.on_disk()
            if setting.card in cards
            and versions.get(setting.library) == setting.version
            and setting.toolchain == verdicts.toolchain()
        )
    except UnigraphError:  # the lines on NVRTC and on the cache give the cause
        found = []
    keys = "backend", "rule", "card", "evidence"
    off = [dict(zip(keys, each, strict=True)) for each in dict.fromkeys(found) if each[-1]]
    return {"proven": len({each for each in found if not each[-1]}), "off": off}


def lines(found: dict[str, Any], has_compiler: bool) -> list[str]:
    if not has_compiler:
        return ["Fusion   off, since it needs NVRTC"]
    state = f"{len(found['off'])} off" if found["off"] else "every rule is eligible"
    return [
        f"Fusion   {state}. Each is proven on the GPU at first use: {found['proven']} so far",
        *("Off      {backend}: {rule}, on {card}: {evidence}".format(**e) for e in found["off"]),
    ]
