"""Packs a recipe's servers onto nodes."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Demand:
    """What one server needs. One that is `alone` shares its nodes with no other."""

    nodes: int
    gpus: int
    alone: bool


@dataclass(frozen=True)
class Placement:
    nodes: range
    cards: Sequence[int] = ()  # its GPUs, if it shares its node


def place(demands: Sequence[Demand], gpus_per_node: int, servers_per_node: int) -> list[Placement]:
    """Puts each server on the first node that has room for it."""
    nodes: list[list[Demand]] = []
    found = []
    for demand in demands:
        with_room = (
            index
            for index, others in enumerate(nodes)
            if len(others) < servers_per_node
            and not (demand.alone or others[0].alone)
            and sum(other.gpus for other in others) + demand.gpus <= gpus_per_node
        )
        first = next(with_room, len(nodes))
        nodes += [[] for _ in range(first + demand.nodes - len(nodes))]
        taken = sum(other.gpus for other in nodes[first])
        found.append((range(first, first + demand.nodes), range(taken, taken + demand.gpus)))
        for others in nodes[first : first + demand.nodes]:
            others.append(demand)
    return [Placement(own, cards if len(nodes[own[0]]) > 1 else ()) for own, cards in found]
