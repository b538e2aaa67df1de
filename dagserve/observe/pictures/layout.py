"""Lays a graph out in layers, by the method of Graphviz's `dot`, with networkx solving for layers and positions.

Layers run down the y axis. The caller swaps the axes for a picture that runs to the right.
"""

import itertools
import statistics
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import TypeAlias

import attrs
import networkx as nx  # type: ignore[import-untyped]

Point: TypeAlias = tuple[float, float]

_NODE_GAP, _EDGE_GAP, _LAYER_GAP = 16, 8, 30
_SWEEPS = 4
_MOST_TO_OPTIMISE = 1500  # Rules. Past this the solver takes seconds, so nodes are just packed.


@attrs.frozen
class Layout:
    """`corners` has each node's top left. An edge's route is pairs of points: a curve within a pair, then a line."""

    size: Point
    corners: dict[str, Point]
    routes: dict[tuple[str, str], list[Point]]


def lay_out(sizes: Mapping[str, Point], edges: Iterable[tuple[str, str]]) -> Layout:
    graph = nx.DiGraph()
    graph.add_nodes_from(sizes)
    graph.add_edges_from(edges, least=1, pull=1)
    depths = {node: int(depth) for node, depth in _solve(graph).items()}
    paths = dict(_paths(graph, depths))
    layered = nx.DiGraph()
    layered.add_nodes_from(graph)
    for (_, target), path in paths.items():
        nx.add_path(layered, path)
        depths.update(zip(reversed(path), itertools.count(depths[target], -1)))
    layers = _order(layered, depths)
    extents: dict[Hashable, Point] = {node: sizes.get(node, (0, 0)) for node in layered}
    across = _spread(layered, layers, extents)

    bands, top = [], 0.0
    for layer in layers:
        bottom = top + max((extents[node][1] for node in layer), default=0)
        bands.append((top, bottom))
        reach = max((abs(across[node] - across[after]) for node, after in layered.out_edges(layer)), default=0)
        top = bottom + _LAYER_GAP + min(reach / 10, 3 * _LAYER_GAP)  # Flat edges are hard to tell apart.
    corners = {
        node: (across[node] - width / 2, (sum(bands[depths[node]]) - height) / 2)
        for node, (width, height) in sizes.items()
    }
    routes = {}
    for (source, target), path in paths.items():
        points = [(across[node], y) for node in path for y in bands[depths[node]]]
        if path[0] == source:
            points[0] = across[source], corners[source][1] + sizes[source][1]
        points[-1] = across[target], corners[target][1]
        routes[source, target] = points
    width = max(across[node] + extents[node][0] / 2 for node in layered)
    return Layout((width, bands[-1][1]), corners, routes)


def _paths(graph: nx.DiGraph, depths: Mapping[Hashable, int]) -> Iterator[tuple[tuple[str, str], list[Hashable]]]:
    """A source's longest edge takes a place in each layer that it passes. Its other edges branch off that line."""
    for source, targets in graph.succ.items():
        if targets:
            furthest = max(targets, key=depths.__getitem__)
            line = [source, *((source, depth) for depth in range(depths[source] + 1, depths[furthest]))]
            for target in targets:
                start = line if target == furthest else [line[depths[target] - depths[source] - 1]]
                yield (source, target), [*start, target]


def _order(layered: nx.DiGraph, depths: Mapping[Hashable, int]) -> list[list[Hashable]]:
    """Uncross edges, by sorting each layer by where its neighbours are, downwards and upwards in turn."""
    layers: list[list[Hashable]] = [[] for _ in range(max(depths.values()) + 1)]
    places: dict[Hashable, float] = {}
    for node in nx.dfs_preorder_nodes(layered):
        places[node] = len(layers[depths[node]])
        layers[depths[node]].append(node)
    for sweep, neighbours in [(layers[::-1], layered.succ), (layers, layered.pred)] * _SWEEPS:
        for layer in sweep:
            layer.sort(key=lambda node: statistics.fmean(places[each] for each in neighbours[node] or [node]))
            places.update(zip(layer, itertools.count()))
    return layers


def _spread(
    layered: nx.DiGraph, layers: list[list[Hashable]], extents: Mapping[Hashable, Point]
) -> dict[Hashable, float]:
    """Each node's centre along its layer, such that edges are as upright as can be."""
    rules = nx.DiGraph()
    rules.add_nodes_from(layered)
    for layer in layers:
        for left, right in itertools.pairwise(layer):
            widths = extents[left][0], extents[right][0]
            rules.add_edge(
                left, right, least=round(sum(widths) / 2) + (_NODE_GAP if all(widths) else _EDGE_GAP), pull=0
            )
    if len(rules.edges) + 2 * len(layered.edges) <= _MOST_TO_OPTIMISE:
        for ends in layered.edges:
            # A point that lies left of both ends, and is pulled to both, costs their distance. Long edges pull hardest.
            pull = 2 ** sum(not extents[end][0] for end in ends)
            rules.add_edges_from(((("slant", *ends), end) for end in ends), least=0, pull=pull)
    centres = _solve(rules)
    margin = min(centres[node] - extents[node][0] / 2 for node in layered)
    return {node: centres[node] - margin for node in layered}


def _solve(rules: nx.DiGraph) -> dict[Hashable, float]:
    """Positions where each edge spans its `least` or more, and the sum of spans times `pull` is smallest.

    That is the dual of a minimum-cost flow: the edges that carry flow are the ones that span no more than they must.
    """
    bounds = nx.DiGraph()
    bounds.add_nodes_from(rules)
    bounds.add_weighted_edges_from((start, end, -least) for start, end, least in rules.edges(data="least"))
    if rules.size("pull") and len(rules.edges) <= _MOST_TO_OPTIMISE:
        demands = {node: rules.in_degree(node, "pull") - rules.out_degree(node, "pull") for node in rules}
        nx.set_node_attributes(bounds, demands, "demand")
        flow = nx.min_cost_flow(bounds)
        bounds.add_weighted_edges_from(
            (end, start, least) for start, end, least in rules.edges(data="least") if flow[start][end]
        )
    # Midway between the lowest and the highest solution, a node with room to move is centred.
    lowest, highest = _distances(bounds), _distances(bounds.reverse())
    middle = {node: (highest[node] - lowest[node]) / 2 for node in rules}
    origin = min(middle.values())
    return {node: position - origin for node, position in middle.items()}


def _distances(bounds: nx.DiGraph) -> Mapping[Hashable, int]:
    graph, source = bounds.copy(), object()
    graph.add_weighted_edges_from((source, node, 0) for node in bounds)
    return nx.goldberg_radzik(graph, source)[1]  # type: ignore[no-any-return]
