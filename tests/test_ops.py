"""Each op against its torch twin, on the ops that the families build."""

import dataclasses
from itertools import accumulate

import pytest
import torch
from tiny import low_bit_model, random_ids, relative_error

from lowbit_llm.kernels import structs
from lowbit_llm.models.text_model import fused_text_model
from lowbit_llm.ops import definitions as ops
from lowbit_llm.ops.lowering import Segment
from lowbit_llm.ops.native import NativeProgram
from lowbit_llm.ops.operands import Slice
from lowbit_llm.ops.program import RotaryTables, Span
from lowbit_llm.ops.twins import TwinStep, run_twin
from lowbit_llm.state.layout import Layout
from lowbit_llm.state.program_state import Advance, ProgramState

MODELS = {
    "gemma2": {},
    "glm4": {"kv_cache": "int8"},
    "qwen3": {"kv_cache": "int4"},
    "qwen3_5_moe_text": {"modules_to_not_convert": ["in_proj_a"]},
    "glm_moe_dsa": {"kv_cache": "int8"},
    "qwen4_moe_text": {},
    "gemma4_text": {},
    "gpt_oss": {},
    "nemotron_h": {},
    "laguna": {},
}
# A last bit before a rounding to int8 or float16 can move the rounded value by a step.
ROUNDING = ops.Project, ops.ProjectHeads, ops.GatedMlp, ops.RoutedExperts, ops.Attend


@pytest.fixture(scope="module")
def models():
    return {name: fused_text_model(low_bit_model(name, options=o)) for name, o in MODELS.items()}


def ops_of(model):
    return [op for segment in model.programs[max(model.programs)].segments for op in segment.ops]


def in_one_buffer(program):
    """The same ops with all buffers side by side in the first, where a test can see them."""
    widths = Segment([op for op in program if not isinstance(op, ops.Select)]).buffer_widths
    starts = dict(zip(widths, accumulate(widths.values(), initial=0), strict=False))

    def moved(value):
        if isinstance(value, Slice):
            return dataclasses.replace(value, buffer=0, offset=starts[value.buffer] + value.offset)
        return tuple(map(moved, value)) if type(value) is tuple else value

    changed = [type(op)(*map(moved, vars(op).values())) for op in program]
    return [ops.Select(1) if isinstance(op, ops.Select) else op for op in changed], sum(
        widths.values()
    )


@pytest.mark.parametrize("name", MODELS)
def test_every_op_matches_its_twin(isa, models, name):
    model = models[name]
    (program, width), state, stores = (
        in_one_buffer(ops_of(model)),
        ProgramState(model.plan.layout),
        {},
    )
    for tokens, tentative, keep in [(37, 3, 4), (1, 0, 1), (30, 0, 30)]:
        ids, advance = random_ids(tokens, seed=tokens), Advance(state, tokens, tentative)
        tables = model.decoder.rotary_tables(torch.arange(tokens)[None] + state.length)
        rotary = [(cos[0], sin[0]) for cos, sin in tables]
        twin = TwinStep({0: torch.randn(tokens, width)}, ids, rotary, keep, stores)
        twin.rounds_weights = isa != "amx"
        for before, op in zip([None, *program], program, strict=False):
            # The experts need their router in the same call, and that destroys its scores.
            if not isinstance(op, ops.RoutedExperts):
                given, start = twin.buffers[0].clone(), tokens - len(twin.buffers[0])
            segment = Segment([before, op] if isinstance(op, ops.RoutedExperts) else [op])
            segment.buffer_widths[0], actual = width, given.clone()
            NativeProgram([segment], state.layout).run(
                [Span(advance, start, tokens, keep)],
                RotaryTables(rotary),
                start,
                ids.tolist(),
                actual,
            )
            run_twin(op, twin)
            expected, found = twin.buffers[0], TwinStep({0: actual[: len(twin.buffers[0])]})
            if isinstance(op, ops.Select):
                assert torch.equal(found.buffers[0], expected)
            elif isinstance(op, ops.ChooseKeys):
                assert torch.equal(found.rows(op.destination), twin.rows(op.destination))
            elif isinstance(op, ops.Route):
                torch.testing.assert_close(found.rows(op.routing), twin.rows(op.routing))
            else:
                written = (
                    vars(op).get("destination") or vars(op).get("heads") or op.queries or op.keys
                )
                error = relative_error(found.rows(written), twin.rows(written))
                assert error < (2e-3 if isinstance(op, ROUNDING) else 1e-5), op
        advance.commit()


def test_these_models_have_every_op(models):
    found = {type(op).__name__.upper() for model in models.values() for op in ops_of(model)}
    # Only ranks gather, which test_ranks.py covers.
    assert found | {"GATHER"} == {kind.name.replace("_", "") for kind in structs.OpKind}


def test_no_op_with_a_slice_of_another_size_is_lowered(models):
    # These take any width, or have it checked against a table when they run.
    free = ops.Route, ops.Angles, ops.Rotate, ops.Combine
    for op in (
        op
        for name in ("qwen3_5_moe_text", "glm_moe_dsa", "nemotron_h")
        for op in ops_of(models[name])
    ):
        for name, columns in vars(op).items():
            is_choice = name == "chosen" or (name == "destination" and type(op) is ops.ChooseKeys)
            if isinstance(columns, Slice) and not isinstance(op, free) and not is_choice:
                wider = dataclasses.replace(columns, size=columns.size + 16)
                with pytest.raises(ValueError, match="^its "):
                    dataclasses.replace(op, **{name: wider}).check()


def test_experts_cannot_be_given_numbers_that_no_router_chose(models):
    experts = next(op for op in ops_of(models["laguna"]) if isinstance(op, ops.RoutedExperts))
    with pytest.raises(ValueError, match="does not choose among its experts"):
        Segment([experts])


@pytest.mark.parametrize("activation", structs.Activation)
def test_every_activation(isa, activation):
    source, gate, output = Slice(0, 0, 3 * 37).split(37, 37, 37)
    op, layout = ops.Combine(source, gate, output, activation=activation), Layout()
    twin = TwinStep({0: torch.randn(9, 3 * 37) * torch.logspace(-4, 1.5, 9)[:, None]})
    actual, span = twin.buffers[0].clone(), Span(Advance(ProgramState(layout), 9), 0, 9, 9)
    NativeProgram([Segment([op])], layout).run([span], RotaryTables([]), hidden=actual)
    run_twin(op, twin)
    torch.testing.assert_close(actual, twin.buffers[0])


def test_columns_that_do_not_broadcast_are_refused():
    rows = Slice(0, 0, 48)
    for source, gate in [(rows, Slice(1, 0, 47)), (rows.heads(16), Slice(1, 0, 2).heads(1))]:
        with pytest.raises(ValueError, match="^its "):
            ops.Combine(source, gate, source).check()
