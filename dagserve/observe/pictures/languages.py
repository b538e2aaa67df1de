"""A step's graph in the languages of Graphviz and Mermaid. Ids are made up, so names appear only inside labels."""

import re
from collections.abc import Iterator

import networkx as nx  # type: ignore[import-untyped]

from dagserve.observe.markup import GREY, INK
from dagserve.observe.pictures.structure import caption, fill_of
from dagserve.observe.text import printable


def as_dot(graph: nx.DiGraph) -> str:
    defaults = [
        'graph [compound=true, fontname="monospace"]',
        f'node [shape=box, style="rounded,filled", fontname="monospace", color="{GREY}"]',
        f'edge [color="{GREY}"]',
    ]
    return "\n".join(["digraph {", *_indented([*defaults, *_dot_lines(graph, "n")]), "}", ""])


def as_mermaid(graph: nx.DiGraph) -> str:
    return "\n".join(["flowchart TD", *_indented(list(_mermaid_lines(graph, "n"))), ""])


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _ids(graph: nx.DiGraph, prefix: str) -> dict[str, str]:
    return {key: f"{prefix}_{index}" for index, key in enumerate(graph)}


def _dot_lines(graph: nx.DiGraph, prefix: str) -> Iterator[str]:
    ids = _ids(graph, prefix)
    for key, node in graph.nodes.items():
        # Graphviz reads both backslash escapes and HTML entities in a label.
        lines = (re.sub(r'["\\]', r"\\\g<0>", printable(line)).replace("&", "&amp;") for line in caption(node))
        label = 'label="{}"'.format("\\n".join(lines))
        if "graph" in node:
            yield f"subgraph cluster_{ids[key]} {{"
            yield from _indented([label, *_dot_lines(node["graph"], ids[key])])
            yield "}"
        else:
            yield f'{ids[key]} [{label}, fillcolor="{fill_of(node)}"]'
    for source, target in graph.edges:
        ends = (("ltail", source), ("lhead", target))
        clips = ", ".join(f"{side}=cluster_{ids[key]}" for side, key in ends if "graph" in graph.nodes[key])
        tail, head = _anchor(graph, source, prefix, -1), _anchor(graph, target, prefix, 0)
        yield f"{tail} -> {head}" + f" [{clips}]" * bool(clips)


def _anchor(graph: nx.DiGraph, key: str, prefix: str, end: int) -> str:
    """An edge to a cluster must name a node inside it: its first or its last."""
    own, inside = _ids(graph, prefix)[key], graph.nodes[key].get("graph")
    return own if inside is None else _anchor(inside, list(inside)[end], own, end)


def _mermaid_lines(graph: nx.DiGraph, prefix: str) -> Iterator[str]:
    ids = _ids(graph, prefix)
    for key, node in graph.nodes.items():
        # Mermaid reads HTML, Markdown, formulas and icons in a label, so all punctuation goes as character codes.
        lines = [re.sub(r"[^\w =,.]|\b_|_\b", _character_code, printable(line)) for line in caption(node)]
        if "graph" in node:
            yield f'subgraph {ids[key]} ["{", ".join(lines) or " "}"]'
            yield from _indented(list(_mermaid_lines(node["graph"], ids[key])))
            yield "end"
        else:
            yield f'{ids[key]}("{"<br>".join(lines) or " "}")'
            yield f"style {ids[key]} fill:{fill_of(node)},color:{INK},stroke:{GREY}"
    yield from (f"{ids[source]} --> {ids[target]}" for source, target in graph.edges)


def _character_code(match: re.Match[str]) -> str:
    """Mermaid finds `$$`, `\\n` and `fa:` even in codes, so a space of no width breaks those up."""
    return f"#{ord(match[0])};" + "#8203;" * (match[0] in "$\\:")
