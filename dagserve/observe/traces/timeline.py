"""Draws slices as a timeline: requests, then the wait for each step, then each thread's work."""

import itertools
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

import attrs

from dagserve.observe.markup import ALARM, GREY, INK, PALETTE, add, canvas, rule, text_width, ticks
from dagserve.observe.text import duration, shorten
from dagserve.observe.traces.slices import Slice, into_lanes, runs_by_thread

_WIDTH, _LEFT, _RIGHT, _TOP = 900, 215, 870, 24
_LANE, _TALLEST_ROW, _ROW_GAP = 18, 54, 6
_LABEL_CELLS = 28
_MOST_THREADS, _MOST_QUEUES, _MOST_REQUESTS_LISTED = 16, 8, 32
_REQUEST_FILL = "#c5cad3"


@attrs.frozen
class _Row:
    label: str
    lanes: list[list[Slice]]

    @property
    def lane_height(self) -> float:
        return min(_LANE, _TALLEST_ROW / len(self.lanes))

    @property
    def height(self) -> float:
        return self.lane_height * len(self.lanes)


def draw(slices: Sequence[Slice]) -> Element:
    origin = min((each.began for each in slices), default=0)
    span = max(max((each.ended for each in slices), default=0) - origin, 1)
    pixel = span / (_RIGHT - _LEFT)  # A shorter wait would only cost a row.
    visible = [each for each in slices if each.kind != "queue" or each.ended - each.began >= pixel]
    rows = [_Row(label, into_lanes(own)) for label, own in _rows(visible) if own]
    steps = dict.fromkeys(each.name for each in slices if each.kind in ("run", "queue"))
    fills = dict(zip(steps, itertools.cycle(PALETTE)))
    bottom = _TOP + sum(row.height + _ROW_GAP for row in rows)
    legend = list(_legend_places(list(fills)[: len(PALETTE)]))
    svg = canvas(_WIDTH, bottom + 10 + (legend[-1][2] + _LANE if legend else 0), "timeline")

    def across(moment: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (moment - origin) / span

    for offset in ticks(span, 7):
        x = across(origin + offset)
        rule(svg, x, _TOP - 4, x, bottom)
        add(svg, "text", duration(offset / 1e9), x=x, y=14, fill=GREY, text_anchor="middle")
    y: float = _TOP
    for row in rows:
        rule(svg, 0, y - _ROW_GAP / 2, _RIGHT, y - _ROW_GAP / 2)
        add(add(svg, "text", shorten(row.label, _LABEL_CELLS), x=2, y=y + 13, fill=GREY), "title", row.label)
        for index, lane in enumerate(row.lanes):
            for each in lane:
                fill = fills[each.name] if each.kind in ("run", "queue") else _REQUEST_FILL
                box = across(each.began), y + index * row.lane_height, across(each.ended), 0.9 * row.lane_height
                _draw_slice(svg, each, fill, *box)
        y += row.height + _ROW_GAP
    for name, x, down in legend:
        add(svg, "rect", x=x, y=bottom + down + 8, width=12, height=12, fill=fills[name])
        add(svg, "text", shorten(name, _LABEL_CELLS), x=x + 16, y=bottom + down + 18, fill=GREY)
    return svg


def _rows(slices: Sequence[Slice]) -> Iterator[tuple[str, list[Slice]]]:
    yield "requests", [each for each in slices if each.kind == "request"]
    yield "nested pipelines", [each for each in slices if each.kind == "pipeline"]
    queues: dict[str, list[Slice]] = {}
    for each in slices:
        if each.kind == "queue":
            queues.setdefault(f"waiting for {each.name}", []).append(each)
    yield from _longest(list(queues.items()), _MOST_QUEUES, "other waits")
    yield from _longest(list(runs_by_thread(slices).items()), _MOST_THREADS, "other threads")


def _longest(rows: list[tuple[str, list[Slice]]], most: int, rest: str) -> list[tuple[str, list[Slice]]]:
    """The `most` rows that take the most time, and one for all the others."""
    if len(rows) <= most + 1:
        return rows
    rows.sort(key=lambda row: -sum(each.ended - each.began for each in row[1]))
    others = sorted((each for _, own in rows[most:] for each in own), key=lambda each: each.began)
    return [*rows[:most], (f"{len(rows) - most} {rest}", others)]


def _draw_slice(svg: Element, each: Slice, fill: str, left: float, top: float, right: float, height: float) -> None:
    width = max(right - left, 1)
    group = add(svg, "g")
    add(group, "title", _hint(each))
    box = add(group, "rect", x=left, y=top, width=width, height=height, fill=fill, stroke=GREY, stroke_width=0.3)
    if each.error is not None:
        box.attrib |= {"stroke": ALARM, "stroke-width": "2"}
    if each.kind == "queue":
        box.set("fill-opacity", "0.6")
    elif height > 0.8 * _LANE:
        serials = " ".join(f"#{serial}" for serial in each.requests)
        name, count = shorten(each.name, _LABEL_CELLS), f"{len(each.requests)} requests"
        labels = [f"{name} {serials}", *[f"{name}, {count}", count] * (len(each.requests) > 1), name, serials]
        if label := next((label for label in labels if text_width(label) + 6 <= width), None):
            add(group, "text", label, x=left + 3, y=top + 12, fill=INK)


def _hint(each: Slice) -> str:
    serials = " ".join(f"#{serial}" for serial in each.requests[:_MOST_REQUESTS_LISTED])
    more = len(each.requests) - _MOST_REQUESTS_LISTED
    parts = [
        f"{each.name} {each.kind}: {duration((each.ended - each.began) / 1e9)}",
        None if each.rows is None else f"a batch of {each.rows} rows",
        f"for {serials}" + f" and {more} more" * (more > 0),
        each.error,
    ]
    return ", ".join(filter(None, parts))


def _legend_places(names: Sequence[str]) -> Iterator[tuple[str, float, float]]:
    x, down = 2.0, 0
    for name in names:
        width = text_width(shorten(name, _LABEL_CELLS)) + 32
        if x + width > _WIDTH:
            x, down = 2, down + _LANE
        yield name, x, down
        x += width
