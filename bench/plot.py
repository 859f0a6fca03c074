"""Draws throughput against the number of adapters, for docs/performance.md."""

import math
from collections.abc import Mapping, Sequence
from html import escape

WIDTH, HEIGHT = 640, 340
LEFT, RIGHT, TOP, BOTTOM = 56, 470, 36, 290
# Of Okabe and Ito's palette.
COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7"]


def svg(title: str, counts: Sequence[int], rates: Mapping[str, Sequence[float]]) -> str:
    """Each contender has a rate for each count."""
    most = max(max(line) for line in rates.values())
    unit: float = 10 ** math.floor(math.log10(most)) / 2
    ticks = math.ceil(most / unit)
    xs = [LEFT + 20 + i * (RIGHT - LEFT - 40) / max(1, len(counts) - 1) for i in range(len(counts))]

    def y_of(rate: float) -> float:
        return BOTTOM - rate / (ticks * unit) * (BOTTOM - TOP)

    def text(x: float, y: float, words: object, anchor: str, color: str = "#333") -> str:
        place = f'x="{x:.0f}" y="{y + 4:.0f}" text-anchor="{anchor}"'
        return f'<text {place} fill="{color}">{escape(str(words))}</text>'

    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="#fff"/>', text(16, 14, title, "start")]
    for rate in (tick * unit for tick in range(0, ticks + 1, 1 + ticks // 8)):
        parts.append(f'<path d="M{LEFT} {y_of(rate):.0f}H{RIGHT}" stroke="#ddd"/>')
        parts.append(text(LEFT - 8, y_of(rate), f"{rate:g}", "end"))
    parts += [text(x, BOTTOM + 14, count, "middle") for x, count in zip(xs, counts, strict=True)]
    parts.append(text((LEFT + RIGHT) / 2, BOTTOM + 34, "distinct adapters in use", "middle"))
    label_y = -math.inf
    for index, (name, line) in enumerate(sorted(rates.items(), key=lambda item: -item[1][-1])):
        color = COLORS[index % len(COLORS)]
        points = [(round(x), round(y_of(rate))) for x, rate in zip(xs, line, strict=True)]
        path = " ".join(f"{x},{y}" for x, y in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{color}" stroke-width="2"/>')
        parts += [f'<circle cx="{x}" cy="{y}" r="3.5" fill="{color}"/>' for x, y in points]
        label_y = max(points[-1][1], label_y + 15)
        parts.append(text(RIGHT + 6, label_y, f"{name}: {line[-1]:.0f}", "start", color))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" '
        'font-family="sans-serif" font-size="13">\n' + "\n".join(parts) + "\n</svg>\n"
    )
