"""The README's bar chart, in SVG."""

from html import escape

_LABELS, _BARS, _ROW, _GAP, _TOP = 210, 400, 15, 12, 66
_WAYS = {
    "hand": ("A hand-written graph", "#9ca3af"),
    "peer": ("torch.compile, reduce-overhead", "#f59e0b"),
    "ours": ("graphed, optimize=True", "#2563eb"),
}


def draw(card, works):
    """`works` has each work's microseconds, by way. Its bars are scaled to the longest."""
    parts, y = [], _TOP
    for number, (label, colour) in enumerate(_WAYS.values()):
        x = (12, 190, 430)[number]
        parts.append(f'<rect x="{x}" y="37" width="12" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{x + 17}" y="48">{label}</text>')
    for work, times in works.items():
        parts.append(
            f'<text x="{_LABELS - 8}" y="{y + 26}" text-anchor="end">{escape(work)}</text>'
        )
        for way, (_, colour) in _WAYS.items():
            length = round(_BARS * times[way] / max(times.values()))
            parts += [
                f'<rect x="{_LABELS}" y="{y}" width="{length}" height="13" fill="{colour}"/>',
                f'<text x="{_LABELS + length + 6}" y="{y + 11}">{times[way]:,.0f}</text>',
            ]
            y += _ROW
        y += _GAP
    width = _LABELS + _BARS + 60
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{y}" '
        'font-family="sans-serif" font-size="13">',
        f'<rect width="{width}" height="{y}" fill="white"/>',
        f'<text x="12" y="24" font-weight="bold">Microseconds a call ({escape(card)})</text>',
    ]
    return "\n".join([*head, *parts, "</svg>\n"])
