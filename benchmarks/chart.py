"""One race as a bar chart in SVG."""

from html import escape

_LABELS, _BARS, _ROW, _TOP = 240, 400, 24, 44


def draw(results, work):
    times = results["work"][work]["microseconds"]["queued"]
    rows = sorted((median, name) for name, (median, _) in times.items())
    width, height = _LABELS + _BARS + 60, _TOP + _ROW * len(rows) + 12
    title = f"Microseconds a queued call: {work} ({results['card']})"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="13">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        f'<text x="12" y="24" font-weight="bold">{escape(title)}</text>',
    ]
    for number, (median, name) in enumerate(rows):
        y, length = _TOP + _ROW * number, round(_BARS * median / rows[-1][0])
        colour = "#2563eb" if name.startswith("graphed") else "#9ca3af"
        parts += [
            f'<text x="{_LABELS - 8}" y="{y + 13}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{_LABELS}" y="{y}" width="{length}" height="17" fill="{colour}"/>',
            f'<text x="{_LABELS + length + 6}" y="{y + 13}">{median:.1f}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
