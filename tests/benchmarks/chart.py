"""Draw the headline rows of docs/performance.md as docs/performance.svg: `python -m tests.benchmarks.chart`."""

import math

from dagserve.observe import markup
from tests.checkout import ROOT

PAGE, CHART = ROOT / "docs/performance.md", ROOT / "docs/performance.svg"
HEADLINES = {  # A row's first cell and its peer, and what the chart calls it.
    ("Chain of 10", "Hamilton"): "Chain of 10 ops, against Hamilton",
    ("Tiny model, 1 row", "signature"): "Tiny model, against its signature",
    ("MLP, 1 row", "signature"): "MLP, against its signature",
    ("Process start to first answer", "tf.saved_model.load"): "First answer, against tf.saved_model.load",
    ("64 threads", ""): "MLP from 64 threads, against batchers",
    ("64 asyncio tasks", ""): "MLP from 64 tasks, against batchers",
    ("Face cascade on 8 threads", "plain loop"): "Face cascade, against a plain loop",
    ("JSON, 1 connection", "mosec"): "REST, 1 connection, against mosec",
    ("JSON, 64 connections", "mosec"): "REST, 64 connections, against mosec",
}
LEFT, PER_DECADE, ROW = 320, 190, 26


def ratios():
    rows = [line.strip("| ").split(" | ") for line in PAGE.read_text(encoding="utf-8").splitlines() if line[:2] == "| "]
    for (work, peer), label in HEADLINES.items():
        (cells,) = [cells for cells in rows if cells[0] == work and cells[2].startswith(peer)]
        yield label, float(cells[3].removesuffix("x")), float(cells[4].split()[1].removesuffix("x"))


def draw():
    def x(ratio):
        return LEFT + PER_DECADE * math.log10(ratio)

    bottom = 30 + ROW * len(HEADLINES)
    svg = markup.canvas(x(100) + 30, bottom + 22, "How many times faster dagserve is than each peer")
    page = markup.add(svg, "g", fill=markup.GREY)
    markup.add(page, "text", "times faster; a tick marks the target", x=LEFT, y=16)
    for ratio in 1, 2, 5, 10, 20, 50, 100:
        markup.add(page, "line", x1=x(ratio), x2=x(ratio), y1=26, y2=bottom, stroke=markup.GREY, stroke_opacity=0.3)
        markup.add(page, "text", f"{ratio}x", x=x(ratio), y=bottom + 16, text_anchor="middle")
    for index, (label, ratio, target) in enumerate(ratios()):
        top, colour = 32 + ROW * index, markup.PALETTE[ratio < target]
        markup.add(page, "text", label, x=LEFT - 8, y=top + 13, text_anchor="end")
        markup.add(page, "rect", x=LEFT, y=top, width=max(x(ratio) - LEFT, 1), height=18, fill=colour)
        markup.add(page, "rect", x=x(target) - 1, y=top - 2, width=2, height=22)
        markup.add(page, "text", f"{ratio:g}x", x=x(max(ratio, target)) + 6, y=top + 13)
    return markup.to_svg(svg) + "\n"


if __name__ == "__main__":
    CHART.write_text(draw(), encoding="utf-8")
