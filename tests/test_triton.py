"""The Triton executor: each op against its twin, its bits, its graphs, and its own checks."""

import copy
import dataclasses
import os
import subprocess
import sys

import pytest
import stand_in
import torch
from interpreted import HAS_GPU, RecordedGraph, triton_device
from tiny import logits_in_chunks, low_bit_model, random_ids, relative_error
from triton_samples import EXPERTS, SAMPLES, routed_experts

import lowbit_llm
from lowbit_llm.devices import operations
from lowbit_llm.executors.frame import Rows
from lowbit_llm.formats.panels import random_weight
from lowbit_llm.formats.table import STORED_FORMATS
from lowbit_llm.kernels import structs
from lowbit_llm.kernels.library import active_isa
from lowbit_llm.ops import definitions as ops
from lowbit_llm.ops.lowering import HOST, Segment, Site
from lowbit_llm.ops.operands import Slice
from lowbit_llm.ops.program import RotaryTables, Span
from lowbit_llm.ops.trees import map_leaves
from lowbit_llm.state.layout import Layout
from lowbit_llm.state.program_state import Advance, ProgramState

triton = pytest.importorskip("triton")
tl = triton.language

from lowbit_llm.devices import triton_backend, triton_kernels, triton_multiplies  # noqa: E402
from lowbit_llm.executors.choice import program_of  # noqa: E402
from lowbit_llm.executors.triton import launches, self_check  # noqa: E402

TILE_FOR = triton_backend.tile_for
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "head_dim": 16}
HYBRID = SMALL | {
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
SCORED = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
without_gpu = pytest.mark.skipif(HAS_GPU, reason="it stands in for a part of a GPU")


@pytest.fixture
def device(monkeypatch):
    with triton_device(monkeypatch) as device:
        yield device


def moved(op, device):
    return map_leaves(op, lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_kernel_matches_its_twin(device, name):
    op = moved(SAMPLES[name](), device)
    op.check()
    assert self_check.difference_from_twin(op, device) < (2e-3 if self_check.rounds(op) else 1e-5)


def test_every_op_has_a_kernel_and_a_sample():
    kinds = {kind.name.replace("_", "") for kind in structs.OpKind} - {"GATHER"}  # between ranks
    samples = [make() for make in SAMPLES.values()]
    assert {type(op).__name__.upper() for op in samples if launches.has_kernel(op)} == kinds


@pytest.mark.parametrize("name", STORED_FORMATS)
def test_a_multiply_has_the_bits_of_its_twin_on_the_cpu(device, name):
    ours = random_weight(STORED_FORMATS[name], 21, 270, ordered=name.startswith("zero"))
    inputs = torch.randn(35 if name in ("int4", "q4_k") else 3, 270)
    weight, ids = ours.to(device), torch.tensor([20, 0, 3])
    native = lowbit_llm.devices.probe.NATIVE
    assert torch.equal(operations.linear(weight, inputs), native.linear(ours, inputs))
    assert relative_error(operations.embedding(weight, ids), native.rows(ours, ids)) < 1e-6


@triton.jit
def permuted_bytes(low, high, selector):
    result = selector * 0
    for index in tl.static_range(4):
        nibble = selector >> 4 * index & 15
        byte = tl.where(nibble & 4 == 0, low, high) >> nibble % 4 * 8 & 255
        # With its top bit, a nibble asks for the byte's sign.
        result |= tl.where(nibble < 8, byte, (byte >> 7) * 255) << 8 * index
    return result


@triton.jit
def dot_of_bytes(left, right, total):
    right += left * 0
    for index in tl.static_range(4):
        total += (left << 24 - 8 * index >> 24) * (right << 24 - 8 * index >> 24)
    return total


@pytest.mark.parametrize("tokens", [1, 3, 19, 70])
@pytest.mark.parametrize("name", ["int4", "int2", "int3", "int5", "q2_k", "q4_k", "sym_int8"])
def test_every_tile_has_the_bits_of_its_twin_on_the_cpu(device, monkeypatch, name, tokens):
    if not HAS_GPU:
        monkeypatch.setattr(triton_kernels, "permute_bytes", permuted_bytes)
        monkeypatch.setattr(triton_multiplies, "permute_bytes", permuted_bytes)
        monkeypatch.setattr(triton_multiplies, "_dot_of_bytes", dot_of_bytes)
        monkeypatch.setattr(triton_backend, "ptx_capability", lambda _: 80)
        monkeypatch.setattr(triton_backend, "tile_for", TILE_FOR)
    columns = 2200 if HAS_GPU or tokens <= 3 else 130  # more groups than a tile takes at once
    weight, inputs = random_weight(STORED_FORMATS[name], 16, columns), torch.randn(tokens, columns)
    expected = lowbit_llm.devices.probe.NATIVE.linear(weight, inputs)
    assert torch.equal(operations.linear(weight.to(device), inputs), expected)


@pytest.mark.parametrize("settings", EXPERTS.values(), ids=EXPERTS)
def test_experts_have_the_bits_of_their_twin_on_the_cpu(device, settings):
    if active_isa() == "portable":
        pytest.skip("these kernels round the exponential's products")
    op, layout, results = routed_experts(**settings), Layout(), []
    scores = Slice(0, 200, op.experts.count)
    rows, span = torch.randn(3, 200 + scores.size), Span(Advance(ProgramState(layout), 3), 0, 3, 3)
    for site in (HOST, Site(device, "triton")):
        segment = Segment([ops.Route(scores, op.routing, True), moved(op, site.device)], site)
        if site != HOST:  # the shares are to be the CPU's
            segment.ops, own = segment.ops[1:], op.routing
            rows[:, own.offset :][:, : own.size] = results[0][:, own.offset :][:, : own.size]
        results.append(rows.clone())
        program_of([segment], layout).run([span], RotaryTables([]), hidden=results[-1])
    assert torch.equal(results[0][:, :200], results[1][:, :200])
    assert not torch.equal(results[1], rows)


def test_attention_has_the_same_bits_in_any_chunk_and_batch(device, monkeypatch):
    layout = Layout(device=device)
    attention = dataclasses.replace(SAMPLES["grouped attention"]().attention, heads=2)
    spec = dataclasses.replace(attention.spec, kv_heads=1, head_size=16, window=70)
    attention = dataclasses.replace(attention, store=layout.add_kv(0, spec))
    queries, output, key, value = (each.heads(16) for each in Slice(0, 0, 96).split(32, 32, 16, 16))
    both = [
        ops.WriteKV(None, key, value, None, None, -1, structs.Pairing.HALVES, attention),
        ops.Attend(queries, attention, output),
    ]
    program, rows = program_of([Segment(both, Site(device, "triton"))], layout), torch.randn(6, 96)
    past = torch.randn(2, 125, 1, 16).to(device)

    def state():
        advance = Advance(ProgramState(layout), 125)
        advance.state.pools[0].pages[-1].fill_(-1)  # NaN, where nothing is written
        advance.state.pools[0].write(0, 0, *past)
        advance.commit()
        return advance.state

    def step(states, parts):
        advances = [Advance(own, len(part)) for own, part in zip(states, parts, strict=True)]
        spans, hidden = [Span(each, 0, each.tokens, 1) for each in advances], torch.cat(parts)
        program.run(spans, RotaryTables([]), hidden=hidden)
        for advance in advances:
            advance.commit()
        return hidden

    whole, own = step([state()], [rows]), state()
    assert whole.isfinite().all()
    assert torch.equal(step([own], [rows[:1]]), whole[:1])
    with monkeypatch.context() as patch:
        patch.setattr(launches, "MOST_TOKENS_BY_LANE", 0)
        assert torch.equal(step([state()], [rows]), whole)
    assert torch.equal(
        step([state(), own], [rows[:3], rows[1:]]), torch.cat((whole[:3], whole[1:]))
    )


def generated(model, ids, **options):
    output = model.generate(ids, **{"max_new_tokens": 4, "lookahead": 0} | SCORED | options)
    return torch.cat(output.logits).cpu(), output


@pytest.mark.slow(40)
def test_graphs_chunks_and_drafts_change_no_bit(monkeypatch, cheap_drafts):
    model, ids = low_bit_model("qwen3_5_moe_text", **HYBRID), random_ids(1, 3)
    expected, plain = generated(model, ids)
    with triton_device(monkeypatch) as device:
        model = lowbit_llm.optimize_model(copy.deepcopy(model), None, optimize_llm="require")
        ids = ids.to(device)
        if not HAS_GPU:
            RecordedGraph.install(monkeypatch, device)
        logits, output = generated(model.to(device), ids)
        assert relative_error(logits, expected) < 0.03
        assert HAS_GPU or (RecordedGraph.captures, RecordedGraph.replays) == (1, 2)
        assert f"fused, in Triton on {device}\n" in repr(lowbit_llm.explain(model))

        # Of these three drafted tokens, the second is wrong. The step replays the prompt's bucket.
        text = output.sequences[0].tolist()
        drafts = [[text[4], text[5] ^ 1, 0]]
        lookup = lowbit_llm.generation.drafters.PromptLookup
        monkeypatch.setattr(lookup, "evidence", lambda *_: 3 * len(drafts))
        monkeypatch.setattr(lookup, "draft_together", lambda *_: [drafts.pop()[:2]])
        drafted, output = generated(model, ids, lookahead=2)
        assert (output.speculation.drafted, output.speculation.accepted) == (2, 1)
        assert torch.equal(drafted, logits)
        assert HAS_GPU or (RecordedGraph.captures, RecordedGraph.replays) == (2, 5)

        whole = logits_in_chunks(model, output.sequences[:, :-1], [6])
        assert torch.equal(whole[0, 2:].cpu(), logits)


@without_gpu
def test_a_kernel_that_fails_its_check_gives_way_to_its_twin(monkeypatch):
    model, ids = (
        low_bit_model(**SMALL, num_key_value_heads=1, num_hidden_layers=1),
        random_ids(1, 1),
    )
    expected, _ = generated(model, ids, max_new_tokens=3)
    with triton_device(monkeypatch, checks=True) as device:
        honest, check = launches._cache_of, self_check._find_problem
        monkeypatch.setattr(launches, "_cache_of", lambda *a: honest(*a)._replace(by_token=True))
        # The other kernels' checks are the tests above.
        is_asked = lambda op: isinstance(op, ops.WriteKV | ops.Attend)  # noqa: E731
        monkeypatch.setattr(
            self_check, "_find_problem", lambda op, d: is_asked(op) and check(op, d) or None
        )
        RecordedGraph.install(monkeypatch, device)
        with pytest.warns(UserWarning, match="failed its check") as caught:
            logits, _ = generated(model := copy.deepcopy(model), ids, max_new_tokens=3)
        assert len(caught) == 2 and relative_error(logits, expected) < 0.03
        assert (RecordedGraph.captures, RecordedGraph.replays) == (3, 6)  # around the two
        assert "with Attend, WriteKV in torch" in repr(lowbit_llm.explain(model))
        with pytest.raises(RuntimeError, match="the kernel of WriteKV failed its check"):
            lowbit_llm.optimize_model(model, None, optimize_llm="require")


@without_gpu
def test_a_graph_that_cannot_be_captured(device, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("not permitted")

    RecordedGraph.install(monkeypatch, device)
    monkeypatch.setattr(torch.cpu, "graph", refuse)
    rows, layout = Slice(0, 0, 4), Layout()
    doubling = [Segment([ops.Combine(rows, None, rows, True)], Site(device, "triton"))] * 2

    def run_three_times(program):
        span, hidden = Span(Advance(ProgramState(layout), 3), 0, 3, 3), torch.ones(3, 4)
        for _ in range(3):
            program.run([span], RotaryTables([]), hidden=hidden)
        return hidden

    with pytest.warns(UserWarning, match="could not be captured") as caught:
        assert (run_three_times(program_of(doubling, layout)) == 64).all()
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match="not permitted"):
        run_three_times(program_of(doubling, layout, strict=True))


@without_gpu
def test_a_device_checks_its_kernels_and_then_copies_only_tokens_to_the_host(monkeypatch):
    model, ids = low_bit_model("mixtral", **SMALL, num_hidden_layers=1), random_ids(1, 2)
    expected, _ = generated(model, ids, max_new_tokens=2)
    with triton_device(monkeypatch, checks=True):
        model.to(device := stand_in.device())
        assert lowbit_llm.explain(model).layers[0].runs_on == f"in Triton on {device}"
        assert relative_error(generated(model, ids, max_new_tokens=2)[0], expected) < 0.03
        monkeypatch.setattr(
            triton.runtime.interpreter.InterpretedFunction, "run", lambda *_, **__: None
        )
        monkeypatch.setattr(Rows, "empty", lambda _, *s, **o: torch.zeros(s, device=device, **o))
        stand_in.calls.clear()
        model.generate(ids, max_new_tokens=3, lookahead=0, do_sample=True, top_p=0.9)
        waits = ("copy to the host", "_local_scalar_dense", "nonzero", "equal")
        assert sum(stand_in.calls[name] for name in waits) == 3


def test_every_kernel_compiles_for_three_gpus():
    script = os.path.join(os.path.dirname(__file__), "native/compile_triton.py")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.check_output([sys.executable, script], env=environment, text=True)
    lines = {tuple(line.split()[:2]): line.split()[2:] for line in output.splitlines()}
    kernels = {kernel for _, kernel in lines}
    assert len(kernels) == 18 and len(lines) == 3 * len(kernels)
    assert all(int(shared) < 99 << 10 for shared, *_ in lines.values())  # sm_89 has no more
    assert all(".s8.s8." in lines[gpu, "multiply"][1] for gpu in ("80", "89", "90"))
