"""Experts that a device and the CPU share: their bits, their overlap, and the cache's policy."""

import dataclasses

import numpy as np
import pytest
import torch
from interpreted import HAS_GPU, RecordedGraph, triton_device
from triton_samples import EXPERTS, routed_experts

from lowbit_llm.executors import expert_cache
from lowbit_llm.executors.choice import program_of
from lowbit_llm.executors.expert_cache import ExpertCache
from lowbit_llm.executors.expert_popularity import CHOICES_PER_SWAP, Popularity
from lowbit_llm.executors.hybrid import share_with_cpu
from lowbit_llm.kernels.experts import padded_rows
from lowbit_llm.kernels.library import active_isa
from lowbit_llm.ops import definitions as ops
from lowbit_llm.ops.lowering import HOST, Segment, Site
from lowbit_llm.ops.operands import Slice
from lowbit_llm.ops.program import RotaryTables, Span
from lowbit_llm.state.layout import Layout
from lowbit_llm.state.program_state import Advance, ProgramState

FIRST, *OTHERS = EXPERTS


@pytest.fixture
def device(monkeypatch):
    if active_isa() == "portable":
        pytest.skip("these kernels round the exponential's products")
    with triton_device(monkeypatch) as device:
        yield device


class Mixture:
    """One op, with the CPU's routing, so that only the experts can cause a difference."""

    def __init__(self, **settings):
        self.op, self.layout = routed_experts(**settings), Layout()
        self.route = ops.Route(Slice(0, 200, self.op.experts.count), self.op.routing, True)
        self.on_cpu = program_of([Segment([self.route, self.op], HOST)], self.layout)

    def shared(self, capacity, device):
        cache = ExpertCache(self.op.experts, capacity, device)
        send, *others = share_with_cpu([self.route, self.op], self.op, cache)[1:]
        # A program of one segment would capture no graph.
        site = Site(device, "triton")
        return cache, program_of([Segment([send], site), Segment(others, site)], self.layout)

    def check(self, program, tokens, favourites=()):
        rows = torch.randn(tokens, 200 + self.op.experts.count)
        rows[:, [200 + each for each in favourites]] += 9
        spans = [Span(Advance(ProgramState(self.layout), tokens), 0, tokens, tokens)]
        self.on_cpu.run(spans, RotaryTables([]), hidden=(expected := rows.clone()))
        rows[:, 150:154] = expected[:, 150:154]
        actual = rows[:, : program.hidden_size].clone()
        program.run(spans, RotaryTables([]), hidden=actual)
        assert torch.equal(actual[:, :154], expected[:, :154])


@pytest.mark.parametrize(
    "name", [FIRST, *(pytest.param(name, marks=pytest.mark.slow(2)) for name in OTHERS)]
)
def test_any_cache_gives_the_bits_of_the_twin_on_the_cpu(device, name):
    mixture = Mixture(**EXPERTS[name])
    count = mixture.op.experts.count
    for capacity in (0, count - 1, count):
        cache, program = mixture.shared(capacity, device)
        mixture.check(program, 3, [0, count - 1])
        hits = {0: 0, count - 1: 3, count: 6}[capacity]
        assert (cache.counts.hits, cache.counts.on_cpu) == (hits, 6 - hits)


def test_a_changing_cache_keeps_the_bits_in_a_captured_graph(device, monkeypatch):
    if not HAS_GPU:
        RecordedGraph.install(monkeypatch, device)
    mixture = Mixture(count=5, bias=True)
    cache, program = mixture.shared(2, device)
    for _ in range(2):
        mixture.check(program, 4, [3, 4])
    assert (cache.counts.hits, cache.counts.swaps) == (0, 0)
    mixture.check(program, 3, [3, 4])
    assert (cache.counts.hits, cache.counts.swaps) == (6, 2)
    assert HAS_GPU or (RecordedGraph.captures, RecordedGraph.replays) == (2, 4)


@pytest.mark.slow(3)
def test_a_prompts_busy_experts_are_streamed_past_the_cache(device, monkeypatch):
    monkeypatch.setattr(expert_cache, "STREAMED_FROM_TOKENS", 4)
    mixture = Mixture(count=7)
    cache, program = mixture.shared(1, device)
    torch.manual_seed(0)
    mixture.check(program, 12, [5])
    assert min(dataclasses.astuple(cache.counts)[:3]) > 0 and cache.counts.streamed >= 12
    assert np.flatnonzero(cache.copies.place_of >= 0).tolist() == [0]


def test_the_kernel_for_cached_experts_matches_its_twin(device):
    from lowbit_llm.executors.triton.self_check import difference_from_twin

    for capacity in (1, 11):
        _, program = Mixture(count=11).shared(capacity, device)
        assert difference_from_twin(program.segments[1].ops[0], device) < 2e-3


def test_an_interrupted_swap_leaves_no_wrong_expert(monkeypatch):
    experts = routed_experts(count=5).experts
    copies = expert_cache.Copies(experts, [0, 1], torch.device("cpu"))
    routing, places = torch.tensor([[0.5, 0.5, 1, 4]]), torch.empty(1, 4)
    copies.translate(routing, places)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(torch.Tensor, "copy_", lambda *_, **__: 1 / 0)
        copies.swap(4, 1)
    copies.translate(routing, places)
    assert places.tolist() == [[0.5, 0.5, -1, -1]]
    copies.swap(4, 0)
    held, size = copies.experts.down.weight, padded_rows(experts.hidden_size)
    assert torch.equal(held.part(0, size).panels, experts.down.weight.part(4 * size, size).panels)


class Layer:
    """Of 64 experts, of which a token chooses 4, and a device holds 12."""

    def __init__(self):
        self.popularity, self.is_held = Popularity(64, 12), np.arange(64) < 12
        self.random, self.swaps, self.choices = np.random.default_rng(0), 0, 0

    def step(self, lengths, favourites=()):
        """Gives the share of hits."""
        for new, old in self.popularity.swaps(self.is_held):
            assert self.is_held[old] and not self.is_held[new]
            self.is_held[[new, old]], self.swaps = (True, False), self.swaps + 1
        scores = self.random.gumbel(size=(sum(lengths), 64))
        scores[:, list(favourites)] += 4
        chosen = scores.argsort()[:, -4:]
        self.popularity.note(chosen, lengths)
        self.choices += chosen.size
        return self.is_held[chosen].mean()

    def decode(self, tokens, favourites=()):
        return np.mean([self.step([1], favourites) for _ in range(tokens)])


def test_a_skewed_router_ends_with_mostly_hits_also_after_its_topic_changes():
    layer = Layer()
    for favourites, tokens in ((range(50, 60), 50), (range(20, 30), 900)):
        assert layer.decode(4, favourites) < 0.3
        layer.decode(tokens, favourites)
        assert layer.decode(100, favourites) > 0.8
    assert layer.swaps <= 30


def test_a_prompt_warms_a_cold_cache():
    layer = Layer()
    layer.step([200], range(50, 60))
    assert layer.decode(4, range(50, 60)) > 0.7


@pytest.mark.parametrize("beside", [[], [1]], ids=["alone", "beside a reply"])
def test_a_long_prompt_does_not_flush_the_cache(beside):
    layer = Layer()
    layer.decode(200, range(50, 60))
    for chunk in range(60):
        layer.step([*beside, 512], range(chunk % 5 * 10, chunk % 5 * 10 + 10))
    assert layer.is_held[50:60].all()


def test_swaps_are_bounded_whatever_the_router_does():
    popularity, is_held, swaps = Popularity(64, 12), np.arange(64) < 12, 0
    for step in range(200):
        missing = np.flatnonzero(~is_held)
        popularity.note(np.tile(np.roll(missing, 4 * step)[:4], (32, 1)), [32])
        for new, old in popularity.swaps(is_held):
            is_held[[new, old]], swaps = (True, False), swaps + 1
    assert swaps == 12
    layer = Layer()
    layer.decode(1500)
    assert layer.swaps < (12 + layer.choices / CHOICES_PER_SWAP) / 4
