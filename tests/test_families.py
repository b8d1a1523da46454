"""The kernels, at the edges of their tiles and pages, against the dequantized stock model.

Rounding activations to int8 is the only intended difference. So the limits are multiples of the
noise that this rounding causes in the stock model, measured on the same input.
"""

import copy
import dataclasses
import functools

import pytest
import torch
from tiny import (
    last_call_was_fused,
    logits_in_chunks,
    low_bit_model,
    plant_in_ops,
    random_ids,
    relative_error,
    with_other_pairs,
    with_window_changed,
)
from tiny_families import FAMILIES
from transformers.cache_utils import DynamicCache

import lowbit_llm
from lowbit_llm.formats import reference
from lowbit_llm.nn.layers import LowBitLinear
from lowbit_llm.ops.definitions import Attend, DeltaRule, WriteKV

# Two independent roundings are sqrt(2) times the noise apart. Single positions scatter more.
MEAN_LIMIT, POSITION_LIMIT = 1.5, 5.0
# Between them: grouped and single heads, head sizes 64 to 512, biases, windows and soft caps.
SHAPES = ["llama", "qwen2", "qwen3", "glm4", "phi3", "gemma2", "mixtral", "qwen3_next", "lfm3"]
SHAPES += ["gemma4_unified_text"]


class HalfPrecisionCache(DynamicCache):
    @classmethod
    def of(cls, model):
        return cls(config=model.config)

    def update(self, keys, values, *args, **kwargs):
        return super().update(keys.half().float(), values.half().float(), *args, **kwargs)


class Trio:
    """Our model, the stock one, and the stock one rounding activations and cache as we do."""

    def __init__(self, family, **overrides):
        # All experts are chosen, since a near tie in a router is no rounding noise. The choice
        # itself is tested with the mixtures.
        fields = FAMILIES[family]
        if experts := fields.get("num_experts") or fields.get("num_local_experts"):
            overrides["num_experts_per_tok"] = experts
        # Its delta net comes last. A head's output can be nearly zero, and only the norm's epsilon
        # then bounds how far rounding is amplified.
        if family == "qwen3_next":
            overrides["rms_norm_eps"] = 1e-4
        self.ours = low_bit_model(family, **overrides)
        self.stock = lowbit_llm.dequantize(self.ours)
        self.rounding = copy.deepcopy(self.stock)
        for name, module in self.ours.named_modules():
            if isinstance(module, LowBitLinear):
                self.rounding.get_submodule(name).forward = functools.partial(
                    rounded_linear, module
                )

    def ratios(self, ids, sizes, mask=None):
        """Our mean and worst distance from either reference, in units of the noise."""
        real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
        ours = logits_in_chunks(self.ours, ids, sizes, mask)[real]
        assert all(last_call_was_fused(self.ours))
        stock = logits_in_chunks(self.stock, ids, sizes, mask)[real]
        rounding = logits_in_chunks(
            self.rounding, ids, sizes, mask, HalfPrecisionCache.of(self.stock)
        )[real]
        assert relative_error(rounding, stock) < 0.05
        noise = (rounding - stock).norm(dim=-1)
        distances = torch.stack([(ours - other).norm(dim=-1) for other in (stock, rounding)])
        # Some positions amplify any rounding, such as those where a router's softmax is steep.
        by_position = distances / noise.clamp(min=noise.mean())
        return distances.mean(1).max() / noise.mean(), by_position.max()

    def check(self, ids, sizes, mask=None):
        mean, worst = self.ratios(ids, sizes, mask)
        assert mean < MEAN_LIMIT and worst < POSITION_LIMIT


def rounded_linear(module, inputs):
    output = reference.linear(module.parsed(), inputs.flatten(0, -2)).unflatten(
        0, inputs.shape[:-1]
    )
    return output if module.bias is None else output + module.bias


@pytest.fixture(scope="module", params=SHAPES)
def trio(request):
    return Trio(request.param)


@pytest.mark.parametrize(
    "sizes", [[63], [43, 20], [30] + [1] * 20], ids=["prefill", "on a cache", "decode"]
)
@pytest.mark.slow(1)
def test_feeding(trio, sizes):
    trio.check(random_ids(1, sum(sizes)), sizes)


@pytest.mark.slow(6)
def test_lengths_around_every_tile_edge(trio):
    # Tokens per tile, query rows per block, keys per page, and tokens per chunk and segment.
    for edge in (6, 24, 48, 64, 256):
        for length in (edge - 1, edge, edge + 1):
            trio.check(random_ids(2, length + 1, seed=length), [length, 1])


def test_padding(trio):
    mask = torch.ones(3, 50, dtype=torch.long)
    mask[0, :17] = mask[1, 38:] = 0
    trio.check(random_ids(3, 50), [10, 38, 1, 1], mask)


@pytest.mark.slow(2)
def test_beams_are_scored_as_the_stock_model_scores_them(trio):
    options = {"max_new_tokens": 8, "num_beams": 3, "num_return_sequences": 3, "eos_token_id": None}
    ids = random_ids(1, 60)
    found = trio.ours.generate(ids, **options, output_scores=True, return_dict_in_generate=True)
    assert torch.equal(found.sequences, trio.ours.generate(ids, **options, use_cache=False))

    def scores(model):
        log_probabilities = model(found.sequences).logits[:, 59:-1].log_softmax(-1)
        return log_probabilities.gather(-1, found.sequences[:, 60:, None]).mean((1, 2))

    torch.testing.assert_close(found.sequences_scores, scores(trio.ours))
    trio.check(found.sequences, [60] + [1] * 8)


@pytest.mark.parametrize("family", SHAPES)
@pytest.mark.slow(15)
def test_position_8193(family):
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 64, "head_dim": 32}
    sizes |= {"partial_rotary_factor": 0.5} if family == "phi3" else {}
    Trio(family, **sizes, intermediate_size=64).check(random_ids(1, 8194), [512] * 16 + [1, 1])


SCALINGS = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 32},
    "llama3": {
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    },
    "longrope": {
        "factor": 4.0,
        "short_factor": [1.0 + i / 64 for i in range(32)],
        "long_factor": [2.0 + i / 4 for i in range(32)],
        "original_max_position_embeddings": 32,
    },
}


@pytest.mark.parametrize("kind", SCALINGS)
@pytest.mark.parametrize("sizes", [[28] + [1] * 10, [20, 30], [230]], ids=str)
def test_rope_scaling_across_the_original_length(kind, sizes):
    rope = {"rope_type": kind, "rope_theta": 100.0, **SCALINGS[kind]}
    window = 32 if kind == "dynamic" else 128
    Trio("llama", rope_parameters=rope, max_position_embeddings=window).check(
        random_ids(1, sum(sizes)), sizes
    )


@pytest.mark.parametrize("family", ["llama", "glm"])
def test_the_check_catches_a_swapped_rotary_layout(monkeypatch, family):
    plant_in_ops(monkeypatch, WriteKV, with_other_pairs)
    trio = Trio(family)
    assert trio.ratios(random_ids(1, 63), [43, 20])[0] > 5 * MEAN_LIMIT


@pytest.mark.parametrize("family, shift", [("mistral", 1), ("mistral", -1), ("llama", 62)])
def test_the_check_catches_a_mask_shifted_by_one(monkeypatch, family, shift):
    # For Llama, a window of 62 hides one key from one query.
    plant_in_ops(monkeypatch, Attend, lambda op: with_window_changed(op, shift))
    ids = random_ids(16, 63)
    assert Trio(family).ratios(ids, [43, 20])[1] > POSITION_LIMIT


def test_the_check_catches_a_delta_rule_with_its_gates_swapped(monkeypatch):
    plant_in_ops(
        monkeypatch,
        DeltaRule,
        lambda op: dataclasses.replace(op, beta=op.time_step, time_step=op.beta),
    )
    assert Trio("qwen3_5_text").ratios(random_ids(1, 63), [43, 20])[0] > 5 * MEAN_LIMIT
