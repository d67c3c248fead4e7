"""Lays a run's graph out in layers, each node after all that it depends on. Lengths are pixels."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from statistics import fmean

from runwright.runs.records import Node

WIDTH, HEIGHT = 224, 84
LAYER_GAP, NODE_GAP = 48, 16
MOST_LAYERS_ACROSS = 4
"""A deeper graph is drawn downwards."""


@dataclass(frozen=True)
class Box:
    node: Node
    x: float
    y: float
    width: int = WIDTH
    height: int = HEIGHT


@dataclass(frozen=True)
class Edge:
    path: str
    target: Node


@dataclass(frozen=True)
class Drawing:
    width: float
    height: float
    boxes: list[Box]
    edges: list[Edge]


def draw(nodes: Sequence[Node]) -> Drawing:
    parents = _direct_parents(nodes)
    depths: dict[str, int] = {}
    for name, own in parents.items():
        depths[name] = max((depths[parent] + 1 for parent in own), default=0)
    count = max(depths.values(), default=0) + 1
    is_across = count <= MOST_LAYERS_ACROSS
    length, breadth = (WIDTH, HEIGHT) if is_across else (HEIGHT, WIDTH)
    step = length + LAYER_GAP
    sides = _sides([node.id for node in nodes], parents, depths, breadth)
    half = max(map(abs, sides.values()), default=0) + breadth / 2

    def turned(along: float, across: float) -> tuple[float, float]:
        return (along, across) if is_across else (across, along)

    def point(along: float, side: float) -> str:
        return "{:g} {:g}".format(*turned(along, half + side))

    def path(parent: str, child: str) -> str:
        side = sides[depths[parent], parent]
        parts = [f"M{point(depths[parent] * step + length, side)}"]
        for depth in range(depths[parent] + 1, depths[child] + 1):
            end, onward = depth * step, sides[depth, child if depth == depths[child] else parent]
            bend = (point(end - LAYER_GAP / 2, each) for each in (side, onward))
            parts += [f"L{point(end - LAYER_GAP, side)} C", *bend, point(end, onward)]
            side = onward
        return " ".join(parts)

    def box(node: Node) -> Box:
        depth = depths[node.id]
        return Box(node, *turned(depth * step, half + sides[depth, node.id] - breadth / 2))

    return Drawing(
        *turned(count * step - LAYER_GAP, 2 * half),
        boxes=[box(node) for node in nodes],
        edges=[Edge(path(each, node.id), node) for node in nodes for each in parents[node.id]],
    )


def _direct_parents(nodes: Sequence[Node]) -> dict[str, list[str]]:
    """Map each node to its parents, in topological order, without edges that a path implies."""
    known = {node.id for node in nodes}
    listed = {node.id: [each for each in node.depends_on if each in known] for node in nodes}
    ancestors: dict[str, set[str]] = {}
    direct = {}
    for name in TopologicalSorter(listed).static_order():
        implied = {each for parent in listed[name] for each in ancestors[parent]}
        ancestors[name] = implied | set(listed[name])
        direct[name] = [parent for parent in listed[name] if parent not in implied]
    return direct


def _sides(
    names: Sequence[str], parents: dict[str, list[str]], depths: dict[str, int], breadth: int
) -> dict[tuple[int, str], float]:
    """How far from the middle each node is, by layer and name.

    A node also has a lane in each later layer that its edges cross, so none runs behind a box.
    """
    layers: defaultdict[int, dict[str, list[str]]] = defaultdict(dict)
    for name in names:
        layers[depths[name]][name] = parents[name]
        for parent in parents[name]:
            for depth in range(depths[parent] + 1, depths[name]):
                layers[depth][parent] = [parent]
    sides: dict[tuple[int, str], float] = {}
    for depth, layer in sorted(layers.items()):
        # Next to where they come from, edges cross fewer others.
        pull = {name: fmean([sides[depth - 1, x] for x in layer[name]] or [0]) for name in layer}
        room = {name: NODE_GAP + (breadth if depths[name] == depth else 0) for name in layer}
        edge = -sum(room.values()) / 2
        for name in sorted(layer, key=pull.__getitem__):
            sides[depth, name] = edge + room[name] / 2
            edge += room[name]
    return sides
