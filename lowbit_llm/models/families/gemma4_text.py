"""Gemma 4: shared keys and values, embeddings for each layer, and experts beside the MLP."""

from dataclasses import replace
from typing import Any

import torch

from ...kernels.structs import Pairing
from ...ops import definitions as ops
from ...ops.operands import Attention, Slice
from ..blocks.attention import Heads, angles, attend, cache_heads, project_output
from ..blocks.mlp import mlp, routed_experts, router_scores
from ..builder import Builder, Pending, Rows
from ..family import Family, Inputs, capped


def _attention(b: Builder, x: Rows, module: Any) -> Pending:
    size = module.head_dim
    if module.is_kv_shared_layer:
        b.common.is_indivisible = True
        window = module.sliding_window or 0
        stores = [store for store in b.layout.kv.values() if store.spec.window == window]
        rows = b.rows(b.project(x, module.q_proj))
        if not stores:
            b.refuse("it reads keys and values that no earlier layer has")
            return project_output(b, rows, module)
        queries = rows.heads(size)
        b.ops.append(ops.Rotate(queries, b.norm_of(module.q_norm), angles(b, size), Pairing.HALVES))
        described = Attention(
            stores[-1], queries.count, module.scaling, sees_whole_span=b.family.sees_whole_span
        )
    else:
        # Without a projection of their own, the values are the keys before their norm.
        projections = [module.q_proj, module.k_proj, *filter(None, [module.v_proj])]
        b.add_bits(2, projections[-1])
        parts = b.rows(b.project(x, *projections)).split(
            *(each.out_features for each in projections)
        )
        queries, keys, values = (parts[index].heads(size) for index in (0, 1, -1))
        heads = Heads(queries, keys, b.rows(b.norm(values, module.v_norm)).heads(size))
        described = cache_heads(b, heads, module, window=module.sliding_window)
    return project_output(b, attend(b, queries, described, module), module)


def _experts(b: Builder, m: Any) -> Pending:
    router, scaled = m.router, b.new_rows(b.hidden.size)
    b.ops.append(
        ops.Normalize(b.hidden, replace(b.norm_of(router.norm), weight=router.scale), scaled)
    )
    scores = router_scores(b, scaled, router.proj)
    b.modify(scores, scale=router.scalar_root_size)
    x = b.rows(b.norm(b.hidden, m.pre_feedforward_layernorm_2))
    routing = {"renormalize": True, "expert_scales": router.per_expert_scale}
    return routed_experts(b, x, scores, m.experts, b.config.top_k_experts, **routing)


def _own_embedding(b: Builder, size: int) -> Slice:
    """The first layer adds a projection of its input to every layer's embedding."""
    embeddings = b.side("per layer", b.config.num_hidden_layers * size)
    if b.index == 0:
        projection = b.outer("per_layer_model_projection")  # GGUF files have it in float
        projected = b.project_with_gates(b.hidden, [], [projection])
        b.add_bits(4, projection)
        b.modify(projected, scale=b.decoder.per_layer_model_projection_scale)
        b.norm(projected.heads(size), b.outer("per_layer_projection_norm")).write(embeddings, True)
    return Slice(embeddings.buffer, embeddings.offset + b.index * size, size)


def layer(b: Builder, m: Any) -> None:
    size = m.first("hidden_size_per_layer_input")
    embedding = _own_embedding(b, size) if size else None
    x = _attention(b, b.norm(b.hidden, m.input_layernorm), m.self_attn)
    b.residual(b.norm(x, m.post_attention_layernorm))
    x = mlp(b, b.norm(b.hidden, m.pre_feedforward_layernorm), m.mlp)
    if m.first("enable_moe_block"):
        dense = b.norm(x, m.post_feedforward_layernorm_1)
        x = b.sum(dense, b.norm(_experts(b, m), m.post_feedforward_layernorm_2))
    b.residual(b.norm(x, m.post_feedforward_layernorm))
    if embedding:
        b.add_bits(4, m.per_layer_input_gate, m.per_layer_projection)
        gate, scale = (
            b.rows(b.project(b.hidden, m.per_layer_input_gate)),
            b.decoder.per_layer_input_scale,
        )
        x = b.combine(embedding, gate, activation=b.activation(m.act_fn), scale=scale)
        b.residual(b.norm(b.project(x, m.per_layer_projection), m.post_per_layer_input_norm))
    b.modify(b.hidden, factor=m.layer_scalar)


def _look_up_embeddings(decoder: Any, inputs: Inputs) -> dict[str, torch.Tensor]:
    if not decoder.hidden_size_per_layer_input:
        return {}
    if (rows := inputs.options.get("per_layer_inputs")) is None:
        rows = decoder.get_per_layer_inputs(inputs.ids, inputs.embeddings)
    return {"per layer": inputs.pack(rows.flatten(2))}


FAMILY = Family(
    "Gemma 4 E2B, E4B, 26B-A4B, 31B",
    layer,
    embedding_scale="embed_scale",
    side_inputs=_look_up_embeddings,
    logits=lambda config, logits: capped(logits, config.get_text_config().final_logit_softcapping),
    rotary_per_layer_type=True,
    output_class="Gemma4TextModelOutputWithPast",
)
