"""The native quantizer, decoder and multiplies against the plain torch reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import relative_error

from lowbit_llm.devices.operations import decode
from lowbit_llm.formats import FORMATS, STORED_FORMATS, PackedWeight, reference
from lowbit_llm.formats.panels import Fields, from_panels
from lowbit_llm.formats.rounded import RoundedMatrix, repack
from lowbit_llm.kernels import matrix as kernels
from lowbit_llm.kernels.library import active_isa, supported_isas
from lowbit_llm.kernels.structs import ScaleType
from lowbit_llm.nn.sources import RoundedSource
from lowbit_llm.quantize.feedback import SecondMoments
from lowbit_llm.quantize.rounding import choose_input_scale, pack

# Relative error on Gaussian weights. No 16-level quantizer with one scale gets below 0.075.
ERRORS = {
    "int4": 0.083,
    "int2": 0.34,
    "int3": 0.17,
    "int5": 0.046,
    "int6": 0.023,  # plain rounding gives 2.6 / 32 / sqrt(12) = 0.0235
    "int8": 0.006,
    "sym_int4": 0.098,
    "asym_int4": 0.093,
    "nf4": 0.095,
    "sym_int8": 0.0063,
}


def packed(weights, name, input_power=None):
    return pack(
        [[weights]], FORMATS[name], choose_input_scale([[[weights]]], FORMATS[name], input_power)
    )


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("size", [1e-9, 0.02, 1e7])
def test_rounding_error_is_as_expected_at_any_magnitude(isa, name, size):
    weights = torch.randn(96, 512) * size
    assert relative_error(reference.decode(packed(weights, name)), weights) < ERRORS[name]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "rows, columns", [(1, 1), (33, 1), (1, 33), (100, 100), (17, 4304), (4304, 33)]
)
def test_any_width_gives_the_bits_of_the_reference(isa, name, rows, columns):
    weight = packed(torch.randn(rows, columns), name, torch.rand(columns))
    assert torch.equal(decode(weight), reference.decode(weight))
    inputs = torch.randn(14, columns)
    expected = reference.linear(weight, inputs)
    assert relative_error(expected, inputs @ reference.decode(weight).T) < 0.03
    for tokens in (1, 2, 3, 4, 5, 6, 7, 8, 9, 14):
        assert torch.equal(kernels.linear(weight.to_struct(), inputs[:tokens]), expected[:tokens])


@given(
    name=st.sampled_from(list(FORMATS)),
    rows=st.integers(1, 90),
    columns=st.integers(1, 300),
    tokens=st.integers(1, 300),
    threads=st.sampled_from([1, 2, 5]),
    seed=st.integers(0, 1000),
)
def test_a_row_ignores_its_batch_threads_and_instruction_set(
    isa, name, rows, columns, tokens, threads, seed
):
    torch.manual_seed(seed)
    weight, bias = packed(torch.randn(rows, columns), name), torch.randn(rows)
    inputs = torch.randn(tokens, columns) * torch.randn(tokens, columns).mul(2).exp()
    expected = reference.linear(weight, inputs) + bias
    torch.set_num_threads(threads)
    assert torch.equal(kernels.linear(weight.to_struct(bias), inputs), expected)
    assert torch.equal(kernels.linear(weight.to_struct(bias), inputs[-1]), expected[-1])


@pytest.mark.parametrize("tokens", [161, 264])
def test_a_prompt_whose_inputs_outgrow_the_cache_has_the_same_bits(isa, tokens):
    weight, inputs = packed(torch.randn(70, 4352), "int4"), torch.randn(tokens, 4352)
    assert torch.equal(kernels.linear(weight.to_struct(), inputs), reference.linear(weight, inputs))


def random_matrix(format, rows, columns, codes=None, ordered=False):
    """Any codes and scales, as another program might have written them."""
    groups = -(-columns // 64)
    codes = (
        torch.randint(2**format.bits, (rows, columns), dtype=torch.uint8)
        if codes is None
        else codes
    )
    scales, factors = torch.randn(rows, groups * format.parts, format.fields), None
    if format.scale_type == ScaleType.HALF:
        scales = scales.half()
    elif format.scale_type == ScaleType.EXPONENT:
        scales = torch.randint_like(scales, -6, 3, dtype=torch.int8)
    elif format.scale_type == ScaleType.BYTE:
        scales = torch.randint_like(scales, -128, 128, dtype=torch.int8)
        factors = torch.randn(rows, -(-groups // 4), format.fields).half()

    def read(wanted):
        return Fields(codes[wanted], scales[wanted], None if factors is None else factors[wanted])

    return RoundedMatrix(
        format, rows, columns, read, 0.25, torch.randperm(columns) if ordered else None
    )


@pytest.mark.parametrize("name", STORED_FORMATS)
@pytest.mark.parametrize("rows, columns, ordered", [(37, 600, False), (16, 100, True)])
def test_every_stored_format_keeps_its_values(isa, name, rows, columns, ordered):
    matrix = random_matrix(STORED_FORMATS[name], rows, columns, ordered=ordered)
    weight, inputs = repack([matrix]), torch.randn(43, columns)
    assert torch.equal(decode(weight), reference.decode(weight))
    assert matrix.format.rotated or torch.equal(decode(weight), matrix.values())
    expected = reference.linear(weight, inputs)
    assert matrix.format.rotated or relative_error(expected, inputs @ matrix.values().T) < 0.03
    for tokens in (1, 2, 3, 4, 5, 6, 14, 43):
        assert torch.equal(kernels.linear(weight.to_struct(), inputs[:tokens]), expected[:tokens])


@pytest.mark.parametrize("name", ["int2", "int3", "int4", "int5", "int6"])
def test_feedback_is_the_plain_recurrence_and_lowers_the_output_error(isa, name):
    format, weights = FORMATS[name], torch.randn(24, 150)
    inputs = torch.randn(4000, 20) @ torch.randn(20, 150) + torch.randn(4000, 150)
    scale = choose_input_scale([[[weights]]], format, inputs.square().mean(0))
    moments = SecondMoments(150)
    for batch in inputs.split(1500):
        moments.add(batch)
    feedback = moments.feedback_coefficients(scale)
    fed, plain = (pack([[weights]], format, scale, feedback=each) for each in (feedback, None))
    errors = [relative_error(inputs @ decode(each).T, inputs @ weights.T) for each in (fed, plain)]
    assert errors[0] < 0.6 * errors[1]

    # Each level is the nearest one to the weight plus its share of the earlier errors.
    fields = from_panels(format, fed.panels, fed.groups)
    values, steps = (
        fields.values(format)[:24],
        fields.scales[:24, :, 0].float().repeat_interleave(64, 1),
    )
    padded = torch.nn.functional.pad(weights / scale, (0, 42))
    rotated = reference.rotate(padded.view(24, 3, 64)).flatten(1)
    aims = (rotated + (rotated - values) @ feedback[:, :192].tril(-1).T) / steps
    nearest = (aims[..., None] - torch.tensor(format.levels)).abs().amin(-1)
    torch.testing.assert_close((aims - values / steps).abs(), nearest, atol=1e-2, rtol=0)


def test_damage_is_found_and_placed():
    weight = packed(torch.randn(100, 200), "int4")
    assert weight.damage() is None
    weight.panels[3, 700] ^= 128
    assert weight.damage() == "a block in rows 48 to 63 is corrupt"
    weight.data[0, 70] += 1
    assert weight.damage() == "its input scales are corrupt"


@pytest.mark.parametrize("name", [name for name in STORED_FORMATS if "." not in name])
def test_the_largest_sums_do_not_overflow(isa, name):
    format = STORED_FORMATS[name]
    ends = [format.levels.index(end(format.levels)) for end in (min, max)]
    weight = repack(
        [random_matrix(format, 32, 128, torch.tensor(ends, dtype=torch.uint8).repeat(128, 16).T)]
    )
    # Flat inputs give the largest dot products, and lone ones the largest input plus level.
    shapes = torch.cat([torch.ones(1, 64), torch.eye(64)[3::4]])
    shapes = torch.stack([shapes, -shapes], 1).flatten(0, 1)
    inputs = (reference.rotate(shapes) if format.rotated else shapes).repeat(1, 2)
    inputs = inputs / weight.input_scale
    for tokens in (2, 8, 34):
        actual = kernels.linear(weight.to_struct(), inputs[:tokens])
        assert torch.equal(actual, reference.linear(weight, inputs[:tokens]))


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("tokens", [8, 27])
def test_an_input_that_is_not_finite_shows_in_its_own_row_only(isa, value, tokens):
    weight, inputs = packed(torch.randn(20, 128), "int4"), torch.randn(tokens, 128)
    inputs[3, 70], inputs[5] = value, 0
    output = kernels.linear(weight.to_struct(), inputs)
    assert output[3].isnan().all() and not output[5].any()
    assert output[torch.arange(tokens) != 3].isfinite().all()


def test_sym_int4_rounds_as_bigdl_does(isa):
    weights = torch.randn(16, 64)
    extreme = weights.gather(1, weights.abs().argmax(1, keepdim=True))
    scale = (extreme / -8).half().float()
    expected = ((weights / scale + 8.5).floor().clamp(max=15) - 8) * scale
    assert torch.equal(decode(packed(weights, "sym_int4")), expected)


@pytest.mark.parametrize("name", FORMATS)
def test_zero_weights_stay_zero_and_nan_is_refused(isa, name):
    weights = torch.zeros(20, 70)
    assert not decode(packed(weights, name)).any()
    weights[19, 69] = float("nan")
    with pytest.raises(ValueError, match="NaN"):
        packed(weights, name)


def test_float_kernels_match_torch_and_ignore_the_batch(isa):
    weight, inputs = torch.randn(37, 203), torch.randn(9, 203)
    product = kernels.float_linear(weight, inputs)
    torch.testing.assert_close(product, inputs @ weight.T, atol=1e-4, rtol=1e-5)
    assert torch.equal(kernels.float_linear(weight, inputs[4]), product[4])


def test_shapes_are_checked_before_native_code():
    weight = packed(torch.randn(20, 70), "int4")
    with pytest.raises(ValueError, match="70 features"):
        kernels.linear(weight.to_struct(), torch.randn(2, 64))
    for row in (-1, 20):
        with pytest.raises(IndexError, match=f"id {row} "):
            kernels.decode_rows(weight.to_struct(), torch.tensor([0, row]))
    with pytest.raises(ValueError, match="cannot hold"):
        PackedWeight.parse(weight.data[:10])
    assert kernels.linear(weight.to_struct(), torch.randn(0, 70)).shape == (0, 20)


def test_an_unknown_instruction_set_lists_the_known(monkeypatch):
    monkeypatch.setenv("LOWBIT_ISA", "sse9")
    with pytest.raises(ValueError, match=", ".join(supported_isas())):
        active_isa()


def test_tensors_without_memory_never_reach_native_code():
    weight, source = (
        packed(torch.randn(20, 70), "int4"),
        RoundedSource.of(random_matrix(FORMATS["nf4"], 3, 70)),
    )
    assert torch.equal(
        kernels.linear(weight.to_struct(), source), reference.linear(weight, source.materialize())
    )
    with pytest.raises(ValueError, match="float32 CPU tensor"):
        kernels.float_linear(source, torch.randn(2, 70))
    fake = torch._subclasses.FakeTensorMode().from_tensor(torch.randn(2, 70))
    with pytest.raises(TypeError, match="not a FakeTensor"):
        kernels.linear(weight.to_struct(), fake)
