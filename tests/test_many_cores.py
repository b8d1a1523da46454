"""Work is spread over any number of threads, in few phases, and no bit depends on how."""

import pytest
import torch
from tiny import last_call_was_fused, logits_in_chunks, low_bit_model, random_ids
from tiny_families import KINDS

from lowbit_llm.kernels import attention as kernels
from lowbit_llm.kernels.op_costs import op_costs
from lowbit_llm.kernels.pages import Pages, PageShape

# Rows that are wide enough to be cut, and too wide for each thread to round them itself.
WIDE = {"hidden_size": 1040, "num_hidden_layers": 1}


def logits_on(threads, model, ids, sizes):
    torch.set_num_threads(threads)
    logits = logits_in_chunks(model, ids, sizes)
    assert all(last_call_was_fused(model))
    return logits


@pytest.mark.parametrize("family", KINDS)
def test_any_number_of_threads_gives_the_same_bits(family):
    """A prompt, then drafts and single tokens, whose keys lie in two segments."""
    model, ids, sizes = low_bit_model(family), random_ids(1, 270), [150, 111, 5, 2, 1, 1]
    alone = logits_on(1, model, ids, sizes)
    for threads in (5, 19):
        assert torch.equal(logits_on(threads, model, ids, sizes), alone), threads


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_moe_text"])
def test_wide_rows_of_a_batch(family):
    fields = {"layer_types": ["full_attention"]} | WIDE
    model, ids, sizes = low_bit_model(family, **fields), random_ids(2, 9), [5, 3, 1]
    alone = logits_on(1, model, ids, sizes)
    for threads in (3, 16):
        assert torch.equal(logits_on(threads, model, ids, sizes), alone)
        assert torch.equal(logits_on(threads, model, ids[:1], sizes), alone[:1])


@pytest.mark.parametrize("window", [0, 700])
def test_attention_in_several_rounds_of_segments(isa, window):
    """Three threads have room for 8 segments of these 140 rows, and the longer sequence has 19."""
    pasts, tokens = [4700, 300, 0], [4, 2, 1]
    pages = [Pages(PageShape(1, 1, 16, False)) for _ in pasts]
    for each, past, count in zip(pages, pasts, tokens, strict=True):
        kernels.append([each], 0, [0], [past + count], *torch.randn(2, past + count, 1, 16))
    queries, outputs = 3 * torch.randn(7, 20, 16), []
    for threads in (1, 3, 40):
        torch.set_num_threads(threads)
        outputs.append(kernels.attend(pages, 0, pasts, tokens, queries, 0.25, window, 0))
    assert all(torch.equal(output, outputs[0]) for output in outputs)


def decoding_costs(model, threads, past=70):
    torch.set_num_threads(1)
    cache = model(random_ids(1, past)).past_key_values
    torch.set_num_threads(threads)
    with op_costs() as costs:
        model(random_ids(1, 1), past_key_values=cache)
    return costs


def test_a_token_meets_one_barrier_for_each_multiply():
    costs = decoding_costs(low_bit_model("llama"), 16)
    for kind, barriers in {"project": 1, "gated_mlp": 2, "attend": 1, "write_kv": 1}.items():
        assert costs[kind].barriers == barriers * costs[kind].calls > 0


def test_routing_and_sorting_need_no_barrier():
    costs = decoding_costs(low_bit_model("qwen3_5_moe_text"), 16)
    assert costs["route"].calls and not costs["route"].barriers
    assert costs["routed_experts"].barriers == 3 * costs["routed_experts"].calls


def test_small_row_wise_ops_share_a_phase():
    costs = decoding_costs(low_bit_model("gemma4_text"), 16)
    small = [costs[kind] for kind in ("normalize", "combine")]
    assert sum(cost.barriers for cost in small) < 0.7 * sum(cost.calls for cost in small)


@pytest.mark.parametrize(
    "family, fields, least",
    [
        ("llama", {"num_attention_heads": 17, "num_key_value_heads": 1}, {"attend": 16}),
        ("deepseek_v3", {}, {"project_heads": 8, "attend": 4}),
        ("qwen3_5_moe_text", {}, {"conv": 16, "delta_rule": 8, "routed_experts": 2}),
    ],
)
def test_few_heads_still_give_many_work_items(family, fields, least):
    costs = decoding_costs(low_bit_model(family, **fields), 16)
    assert {kind: min(costs[kind].fewest_items, least[kind]) for kind in least} == least


def test_a_tokens_indexer_scores_are_shared():
    model = low_bit_model("glm_moe_dsa")
    assert decoding_costs(model, 1)["choose_keys"].barriers == 2
    assert decoding_costs(model, 16)["choose_keys"].barriers == 4
    # With fewer keys than it may choose, it only stores the new one.
    assert decoding_costs(model, 16, past=5)["choose_keys"].barriers == 1
