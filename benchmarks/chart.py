"""The headline ratios as SVG: bars on a logarithmic axis, which start where both sides are even."""

from collections.abc import Sequence
from html import escape
from math import ceil, floor, log2

from benchmarks import report
from benchmarks.targets import Result

WIDTH, ROW, TOP = 760, 24, 64
PEER_X, LEFT, RIGHT = 196, 340, 690
MET, MISSED, UNTARGETED = "#1f6feb", "#e8710a", "#9aa4af"
INK, FAINT, GRID = "#1f2328", "#656d76", "#e4e7eb"


def svg(results: Sequence[Result], scale: float) -> str:
    ratios = [ratio for each in results for ratio in (each.ratio, each.target.ratio) if ratio]
    low, high = floor(log2(min([0.5, *ratios]))), ceil(log2(max([2, *ratios])))
    bottom = TOP + ROW * len(results)

    def x(ratio: float) -> float:
        return round(LEFT + (log2(ratio) - low) / (high - low) * (RIGHT - LEFT), 1)

    title = "How many times better forebay is than its peer"
    parts = [_text(16, 26, title, style='font-size="15" font-weight="600"')]
    parts.append(_text(16, 45, report.processor() + f", at scale {scale:g}" * (scale != 1), FAINT))
    for power in range(low, high + 1):
        label = f"{2**power}" if power >= 0 else f"1/{2**-power}"
        parts.append(_box(x(2**power) - 0.5, TOP, 1, bottom - TOP, GRID if power else FAINT))
        parts.append(_text(x(2**power), bottom + 16, label, FAINT, 'text-anchor="middle"'))
    for index, result in enumerate(results):
        y, (work, least) = TOP + ROW * index, result.target
        colour = MISSED if result.is_missed else MET if least else UNTARGETED
        start, end = sorted([x(1), x(result.ratio)])
        figure = f"{result.ratio:.{2 if result.ratio < 10 else 1}f}"
        parts += [_text(16, y + 16, work), _text(PEER_X, y + 16, result.peer, FAINT)]
        parts.append(_box(start, y + 6, max(end - start, 1), 12, colour))
        parts.append(_text(WIDTH - 24, y + 16, figure, style='text-anchor="end" font-weight="600"'))
        if least:
            parts.append(_box(x(least) - 1, y + 3, 2, 18, INK))
    legend = [("target", 2, INK), ("met", 12, MET), ("missed", 12, MISSED)]
    for index, (label, width, colour) in enumerate([*legend, ("no target", 12, UNTARGETED)]):
        left = LEFT + 90 * index
        parts.append(_box(left + 12 - width, bottom + 30, width, 12, colour))
        parts.append(_text(left + 18, bottom + 40, label, FAINT))
    size = f'width="{WIDTH}" height="{bottom + 56}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {WIDTH} {bottom + 56}" '
            f'font-family="Helvetica, Arial, sans-serif" font-size="13"><title>{title}</title>',
            f'<rect {size} rx="6" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _text(x: float, y: float, words: str, colour: str = INK, style: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" fill="{colour}" {style}>{escape(words)}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" fill="{colour}"/>'
