"""Small ops with every setting that changes a kernel. Sizes are no powers of two."""

import torch

from lowbit_llm.formats.panels import random_weight
from lowbit_llm.formats.table import STORED_FORMATS
from lowbit_llm.kernels.experts import padded_rows
from lowbit_llm.kernels.structs import Activation, NormKind, Pairing
from lowbit_llm.ops import definitions as ops
from lowbit_llm.ops.operands import Attention, Experts, Linear, Norm, Slice
from lowbit_llm.state.layout import KV, ConvHistory, DeltaState, Layout, ScanState


def linear(rows, columns, format="int4", bias=False, rank=0):
    weight = random_weight(STORED_FORMATS[format], rows, columns)
    weight.input_scale.div_(256)  # outputs of a size at which activations bend
    weight.data.view(-1)[64:][: weight.input_scale.nbytes] = weight.input_scale.view(torch.int8)
    lora = (torch.randn(rank, columns) / 8, torch.randn(rows, rank)) if rank else None
    return Linear("", rows, columns, weight, torch.randn(rows) if bias else None, lora)


def norm(size, **settings):
    return Norm(torch.randn(size), 1e-5, **settings)


def heads(buffer, count, size):
    """With other columns before them and between them."""
    return Slice(buffer, 16, size, count, 1, size + 16)


def rows(buffer, size):
    return Slice(buffer, 3, size)


def attention(count, spec, int8=False, **settings):
    return Attention(Layout("int8" if int8 else "float16").add_kv(0, spec), count, 0.2, **settings)


def attend(count, spec, int8=False, sinks=False, latent=False, chosen=None, run=1, **settings):
    size = spec.head_size if latent else spec.value_size or spec.head_size
    return ops.Attend(
        *(heads(3, count, spec.head_size), attention(count, spec, int8, **settings)),
        *(heads(4, count, size), torch.randn(count) + 3 if sinks else None),
        *(heads(5, count, spec.value_size) if latent else None, chosen and rows(6, chosen), run),
    )


def write_kv(spec, int8, pairing, norms=True):
    size, count = spec.head_size, spec.kv_heads
    return ops.WriteKV(
        *(
            heads(3, 2 * count, size),
            heads(4, count, size),
            heads(5, count, spec.value_size or size),
        ),
        *((norm(size), norm(count * size, weight_offset=1.0)) if norms else (None, None)),
        *(0, pairing, attention(2 * count, spec, int8)),
    )


def choose_keys(run, weights):
    store = Layout().add_kv(0, KV(1, 48, 0, index_run=run))
    queries = Slice(3, 0, 3 * 48).heads(48)
    return ops.ChooseKeys(queries, rows(4, 48), rows(5, 3) if weights else None, store, rows(6, 7))


def conv(taps, dilation=1, **settings):
    store = Layout().add_recurrent(0, ConvHistory(50, (taps - 1) * dilation + 1))
    sources, weight = (heads(3, 2, 15), rows(4, 20)), torch.randn(50, 1, taps)
    return ops.Conv(sources, weight, store, rows(5, 50), dilation=dilation, **settings)


def recurrence(kind, state, *settings):
    store = Layout().add_recurrent(0, state(2, 48, 32))
    inputs = heads(3, 1, 48), heads(4, 1, 48), heads(5, 2, 32), heads(6, 2, 1)
    return kind(*inputs, torch.randn(2), torch.randn(2), store, heads(7, 2, 32), *settings)


def routed_experts(count=5, activation=Activation.SILU, has_up=True, bias=False, **settings):
    stacks = []
    for size, columns in ((20 * (1 + has_up), 70), (70, 20)):
        stack = linear(count * padded_rows(size), columns)
        stacks.append(
            Linear(
                "", stack.rows, columns, stack.weight, torch.randn(count, size) if bias else None
            )
        )
    experts = Experts(*stacks, count, 2, 70, activation, has_up, **settings)
    return ops.RoutedExperts(Slice(0, 0, 70), Slice(0, 150, 4), experts, Slice(0, 75, 70), True)


def activation(kind):
    return lambda: ops.Combine(rows(3, 37), rows(4, 37), rows(5, 37), False, kind, 4.0)


EXPERTS = {
    "few experts": {"count": 3, "activation": Activation.CLAMPED_SWISH, "bias": True},
    "more experts than slots": {"count": 11},
    "scaled inputs": {
        "count": 2,
        "activation": Activation.GELU_TANH,
        "has_up": False,
        "scales_input": True,
    },
}
_LATENT = KV(1, 48, 0, 16, keys_by_token=True)
SAMPLES = {
    "embed": lambda: ops.Embed(linear(40, 70, "int6"), torch.tensor(3.0), rows(0, 70)),
    "project": lambda: ops.Project(
        *(rows(0, 70), norm(70)),
        (linear(20, 70, bias=True), linear(5, 70, rank=3), linear(18, 70, "q4_1")),
        *(rows(3, 43), True),
    ),
    "project heads": lambda: ops.ProjectHeads(
        heads(3, 2, 24), linear(52, 24, "int8", True), 32, heads(4, 2, 20)
    ),
    "float project": lambda: ops.FloatProject(
        rows(3, 1030), torch.randn(5, 1030), torch.randn(5), rows(4, 5)
    ),
    "mlp": lambda: ops.GatedMlp(
        rows(0, 40),
        norm(40),
        (linear(60, 40),),
        linear(40, 30, rank=2),
        Activation.SILU,
        rows(0, 40),
        True,
    ),
    "layer norm": lambda: ops.Normalize(
        heads(3, 3, 20), norm(60, bias=torch.randn(60), kind=NormKind.LAYER), heads(4, 3, 20), True
    ),
    "weightless norm": lambda: ops.Normalize(
        Slice(3, 0, 20, 4, 2, 50), Norm(None, 1e-6), heads(4, 4, 20)
    ),
    **{kind.name.lower(): activation(kind) for kind in Activation},
    "sum of heads": lambda: ops.Combine(
        heads(3, 3, 20), heads(4, 3, 1), rows(5, 20), True, factor=torch.tensor([0.7])
    ),
    "sum of columns": lambda: ops.Combine(heads(3, 2, 20), rows(4, 20), heads(5, 2, 1), scale=0.3),
    "gate alone": lambda: ops.Combine(
        None, rows(3, 20), heads(4, 2, 20), activation=Activation.TANH
    ),
    "angles": lambda: ops.Angles(0, rows(3, 12)),
    "rotate": lambda: ops.Rotate(heads(3, 3, 20), None, rows(4, 12), Pairing.ADJACENT_TO_HALVES),
    "write": lambda: write_kv(KV(2, 48, 0), False, Pairing.HALVES),
    "write int8 by token": lambda: write_kv(_LATENT, True, Pairing.ADJACENT, norms=False),
    "grouped attention": lambda: attend(6, KV(2, 48, 0), sinks=True, soft_cap=2.0),
    "int8 window": lambda: attend(1, KV(1, 16, 70, 48), int8=True),
    "chunks": lambda: attend(1, KV(1, 16, 48), is_chunked=True),
    "whole span": lambda: attend(1, KV(1, 16, 1), sees_whole_span=True),
    "latent": lambda: attend(3, _LATENT, int8=True, latent=True),
    "sparse latent": lambda: attend(3, _LATENT, latent=True, chosen=70),
    "sparse runs": lambda: attend(2, KV(1, 16, 0, keys_by_token=True), chosen=7, run=3),
    "indexer": lambda: choose_keys(1, weights=True),
    "indexer of runs": lambda: choose_keys(3, weights=False),
    "conv": lambda: conv(3, bias=torch.randn(50), activation=Activation.SILU),
    "dilated conv": lambda: conv(2, dilation=9),
    "delta rule": lambda: recurrence(ops.DeltaRule, DeltaState, heads(8, 2, 1)),
    "scan": lambda: recurrence(ops.Scan, ScanState, torch.randn(2), 0.3, 1.0),
    "softmax router": lambda: ops.Route(
        rows(3, 12), rows(4, 6), False, expert_scales=torch.randn(12)
    ),
    "grouped router": lambda: ops.Route(
        rows(3, 15), rows(4, 6), True, 0.1, True, torch.randn(15) / 4, 5, 2, scale=1.7
    ),
    "router by each group's best": lambda: ops.Route(
        rows(3, 12), rows(4, 4), True, groups=3, best_of_group=1
    ),
    **{
        name: lambda settings=settings: routed_experts(**settings)
        for name, settings in EXPERTS.items()
    },
    "select": lambda: ops.Select(3),
}

# The largest sizes of released models, at which kernels must still fit in shared memory.
_DEEPSEEK = KV(1, 512, 0, 64, keys_by_token=True)
RELEASED = {
    "Llama": lambda: attend(32, KV(8, 128, 0)),
    "Qwen3.5": lambda: attend(16, KV(2, 256, 0)),
    "Gemma 4": lambda: attend(16, KV(2, 512, 0), int8=True),
    "DeepSeek-V3": lambda: attend(128, _DEEPSEEK, latent=True),
    "GLM-5": lambda: attend(64, _DEEPSEEK, latent=True, chosen=2048),
    "norm": lambda: ops.Normalize(Slice(0, 0, 7168), norm(7168), Slice(3, 0, 7168)),
}
