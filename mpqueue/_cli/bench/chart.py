"""Comparisons as an SVG chart: one bar for each row, from level with the best peer to mpqueue's ratio."""

from __future__ import annotations

import math
from collections.abc import Iterable
from html import escape

from mpqueue._cli.bench.comparison import Comparison
from mpqueue._cli.bench.report import figure, machine

WIDTH, LEFT, RIGHT, TOP, STEP = 900, 320, 690, 70, 24
INK, FAINT, GRID, AHEAD, BEHIND = "#1f2328", "#656d76", "#d8dee4", "#0b7fab", "#c4622d"


def _text(x: float, y: float, words: str, anchor: str = "start", colour: str = INK, size: int = 13) -> str:
    style = f'text-anchor="{anchor}" fill="{colour}" font-size="{size}"'
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(words)}</text>'


def chart(comparisons: Iterable[Comparison]) -> str:
    rows = [(each.row.title, each.best_peer, each.ratio) for each in comparisons if each.ratio is not None]
    # The scale is logarithmic, so that twice as fast and half as fast have bars of one length.
    powers = [math.log2(ratio) for _, _, ratio in rows]
    low, high = math.floor(min([0, *powers])), math.ceil(max([1, *powers]))
    bottom = TOP + STEP * len(rows)

    def place(power: float) -> float:
        return LEFT + (RIGHT - LEFT) * (power - low) / (high - low)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 36}" width="{WIDTH}"'
        ' font-family="Helvetica, Arial, sans-serif">',
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        _text(20, 30, "mpqueue against the best peer in each row", size=17),
        _text(20, 50, f"Above 1x, mpqueue is ahead. {machine()}.", colour=FAINT),
    ]
    for tick in range(low, high + 1):
        x = place(tick)
        parts.append(f'<path d="M{x:.1f} {TOP}V{bottom}" stroke="{GRID if tick else INK}"/>')
        if tick % math.ceil((high - low) / 8) == 0:
            parts.append(_text(x, bottom + 18, f"{2.0**tick:g}x", "middle", FAINT, 11))
    for index, ((title, peer, ratio), power) in enumerate(zip(rows, powers, strict=True)):
        y = TOP + STEP * index
        start, end = sorted((place(0), place(power)))
        colour = AHEAD if ratio >= 1 else BEHIND
        parts += [
            _text(LEFT - 12, y + 16, title, "end"),
            f'<rect x="{start:.1f}" y="{y + 4}" width="{end - start:.1f}" height="16" fill="{colour}"/>',
            _text(RIGHT + 56, y + 16, f"{figure(ratio)}x", "end"),
            _text(RIGHT + 66, y + 16, str(peer), colour=FAINT),
        ]
    return "\n".join([*parts, "</svg>\n"])
