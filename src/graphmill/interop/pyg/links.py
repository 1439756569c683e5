"""A link loader's negatives, and the edges that it hides."""

import itertools
import math
from typing import Any

import numpy as np
import torch
from torch_geometric.sampler import NegativeSampling

from graphmill.base.arrays import Array, as_array
from graphmill.base.errors import InputError
from graphmill.base.rng import rng_key
from graphmill.base.threads import spans
from graphmill.graph.graph import Graph
from graphmill.graph.pyg import end_types
from graphmill.interop.pyg.topology import Topology
from graphmill.kernels import cpu
from graphmill.sampling.link_arcs import LinkArcs
from graphmill.sampling.neighbor import NeighborSampler

# Each round doubles the candidates of the negatives that are still wanted, up to so many in all.
_ROUNDS, _CANDIDATES = 24, 1 << 18


class SeededNegativeSampling:
    """Makes a `NegativeSampling` for each batch that draws from that batch's own stream, since
    torch's one generator would make the result depend on which thread came first."""

    def __init__(self, rule: Any, topology: Topology, edge_type: Any) -> None:
        self._rule, self._sums = rule, {}
        for end, kind in zip(("src", "dst"), end_types(edge_type), strict=True):
            if (given := getattr(rule, f"{end}_weight")) is None:
                continue
            weight, count = as_array(given, f"{end}_weight"), topology.counts[kind]
            sums = np.cumsum(weight, dtype=np.float64)
            if weight.shape != (count,) or not (count and weight.min() >= 0 < sums[-1] < np.inf):
                raise InputError(
                    f"neg_sampling.{end}_weight must give each of the {count:,} nodes a finite "
                    "weight, 0 or more, and some node a weight above 0."
                )
            self._sums[end] = sums / sums[-1]

    def for_batch(self, key: tuple[int, ...]) -> Any:
        rule, calls = NegativeSampling(self._rule.mode, self._rule.amount), itertools.count()

        def sample(count: int, end: str, nodes: int) -> torch.Tensor:
            sums, out = self._sums.get(end), np.empty(count, np.int64)
            bounds = np.full(count, nodes if sums is None else 2**53)
            cpu.random.fill_below(rng_key(key[0], "negatives", *key[1:], next(calls)), bounds, out)
            return torch.from_numpy(
                out if sums is None else sums.searchsorted(out / 2**53, "right")
            )

        rule.sample = sample
        return rule


class LinkGuard:
    """Hides a batch's links from its sample, and keeps edges from among its negatives.

    The edges that count are those of the links' own type, and of any type that mirrors it. Other
    types stay, as they will be there when the model predicts.
    """

    def __init__(
        self,
        sampler: NeighborSampler,
        topology: Topology,
        kind: Any,
        links: Any,
        hide: bool,
        check: bool,
    ) -> None:
        """`links` is an `EdgeSamplerInput` of all the loader's links."""
        if not isinstance(sampler.graph, Graph):
            raise InputError(
                "hide_links and check_negatives need the whole graph on each rank. "
                "Partition with replicate=True, or leave them out."
            )
        self.hides, self.checks, self._topology, self._kind = hide, check, topology, kind
        self._offsets = np.array([[topology.offset(end)] for end in end_types(kind)])
        # An edge that has only its source's time cannot be told from its repeats by time.
        self._by_time = sampler.temporal is not None and not topology.node_time
        counted = _counted_types(sampler, topology, kind)
        self._arcs = LinkArcs(sampler, counted, at_any_time=check or not self._by_time)
        self._sampler = sampler
        if check:
            self._links = self._keys(self._pairs(links))
            self._links.sort()

    def hidden(self, links: Any) -> Array:
        pairs, time = self._pairs(links), None
        if self._by_time:
            time = self._sampler.core.checked_time(links.time, pairs.shape[1])
        return self._arcs.of_links(pairs, time)

    def checked_negatives(self, rule: Any, links: Any) -> Any:
        """A rule whose pairs are no edge or link, and whose nodes exist by their time."""
        given = self._pairs(links)
        count = math.ceil(given.shape[1] * rule.amount)
        # The link of each negative, as PyG lays them out.
        by_rows = rule.is_triplet() and not self._sampler.core.plan.disjoint
        origin = np.arange(count) // rule.amount if by_rows else np.arange(count) % given.shape[1]
        found, wanted = given[:, origin], np.arange(count)
        for attempt in range(_ROUNDS):
            if not len(wanted):
                break
            tried = wanted.repeat(max(1, min(1 << attempt, _CANDIDATES // len(wanted))))
            pairs, is_free = self._candidates(rule, links, given, origin[tried])
            settled, first = np.unique(tried[is_free], return_index=True)
            found[:, settled], wanted = pairs[:, is_free][:, first], np.setdiff1d(wanted, settled)
        if len(wanted):
            source = int(links.row[origin[wanted[0]]])
            raise InputError(
                f"No negative was found for the link from node {source}, "
                "as nearly every pair that could be one is an edge. Leave out its links, or "
                "check_negatives."
            )
        ends = dict(zip(("src", "dst"), torch.from_numpy(found - self._offsets), strict=True))
        rule.sample = lambda count, end, nodes: ends[end]
        return rule

    def _candidates(
        self, rule: Any, links: Any, given: Array, origin: Array
    ) -> tuple[Array, Array]:
        """A pair for each of the links at `origin`, and whether it can be their negative."""
        topology, pairs, is_free = self._topology, given[:, origin], np.ones(len(origin), bool)
        for side in (1,) if rule.is_triplet() else (0, 1):
            kind = end_types(self._kind)[side]
            drawn = rule.sample(len(origin), ("src", "dst")[side], topology.counts[kind]).numpy()
            pairs[side] = drawn + self._offsets[side]
            if kind in topology.node_time:
                is_free &= topology.node_time[kind][drawn] <= links.time.numpy()[origin]
        for ends in (pairs,) if self._sampler.graph.directed else (pairs, pairs[::-1]):
            keys = self._keys(ends)
            is_free &= self._links.take(self._links.searchsorted(keys), mode="clip") != keys
        return pairs, is_free & ~self._arcs.are_taken(pairs, given[:, :0])

    def _keys(self, pairs: Array) -> Array:
        """Beyond 2^32 nodes two pairs may share one, which only rules out a good negative."""
        return pairs[0] * self._sampler.graph.num_nodes + pairs[1]

    def _pairs(self, links: Any) -> Array:
        return np.stack([links.row.numpy(), links.col.numpy()]) + self._offsets


def _counted_types(sampler: NeighborSampler, topology: Topology, kind: Any) -> list[bool]:
    """For each of the graph's edge types, whether it is the links' own or mirrors that.

    A mirror runs the other way, and has rev_ before the name or else as many edges.
    """
    types, numbers = len(sampler.graph.edge_types), sampler.core.plan.rows.edge_type
    if kind is None or numbers is None:
        return [True] * types
    sizes = np.zeros(types, np.int64)
    for start, stop in spans(len(numbers), 1 << 22):
        sizes += np.bincount(numbers[start:stop], minlength=types)
    number_of = dict(zip(topology.edge_types, topology.type_numbers, strict=True))
    size_of = {each: sizes[at] for each, at in number_of.items() if at < types}
    counted = [False] * types
    for other in size_of:
        is_named = other[1].removeprefix("rev_") == kind[1].removeprefix("rev_")
        is_mirror = other[::-2] == kind[::2] and (is_named or size_of[other] == size_of.get(kind))
        counted[number_of[other]] |= bool(other == kind or is_mirror)
    return counted
