"""Draws the README's chart from the performance page's workloads: python benchmarks/chart.py"""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
_LEFT, _BARS, _ROW, _TOP = 170, 440, 30, 62  # pixels
_SERIES = {"Second half of the run": "#2563eb", "Whole run, with captures": "#93c5fd"}


def workloads():
    """Return each workload's two speed-ups, which are the table's second and third figures."""
    page = (DOCS / "performance.md").read_text()
    table = page[page.index("| Workload |") :].partition("\n\n")[0]
    rows = re.findall(r"^\| `(\w+)` \| [\d.]+ \| ([\d.]+) \| ([\d.]+) \|", table, re.MULTILINE)
    return {name: (float(later), float(whole)) for name, later, whole in rows}


def draw(speed_ups):
    scale = _BARS / max(map(max, speed_ups.values()))
    width, height = _LEFT + _BARS + 50, _TOP + _ROW * len(speed_ups) + 20
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="12">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        '<text x="12" y="22" font-weight="bold">Speed-up of graphed over eager</text>',
    ]
    for x, (label, colour) in zip((12, 200), _SERIES.items(), strict=True):
        parts.append(f'<rect x="{x}" y="34" width="12" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{x + 17}" y="44">{label}</text>')
    eager = _LEFT + round(scale)
    parts.append(f'<path d="M{eager} {_TOP - 6}V{height - 20}" stroke="#d1d5db"/>')
    parts.append(f'<text x="{eager}" y="{height - 7}" text-anchor="middle">eager</text>')
    for row, (name, ratios) in enumerate(speed_ups.items()):
        top = _TOP + _ROW * row
        label = f'<text x="{_LEFT - 8}" y="{top + 16}" text-anchor="end">{escape(name)}</text>'
        parts.append(label)
        for y, ratio, colour in zip((top, top + 12), ratios, _SERIES.values(), strict=True):
            length = round(scale * ratio)
            parts += [
                f'<rect x="{_LEFT}" y="{y}" width="{length}" height="11" fill="{colour}"/>',
                f'<text x="{max(_LEFT + length, eager) + 5}" y="{y + 10}">{ratio:.2f}</text>',
            ]
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(draw(workloads()))
