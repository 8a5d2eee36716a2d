"""Each scheme's rounding of weights and of activations, against its formula in numpy."""

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import quantscope as qs
from quantscope.formats.activations import Activations
from quantscope.formats.elements import E4M3FN, E5M2, INTEGERS
from quantscope.formats.schemes import CHANNEL, E8M0, NVFP4, TENSOR, Scheme, mx
from quantscope.formats.weight import assemble
from quantscope.layers.quantizer import Quantizer
from support import FLOAT, LAYER, VECTORS, assert_same, expected, fixture

EXACT_ROWS = [row for row in range(64) if row not in (0, 8, 9, 10, 21, 22, 24)]


def by_block(x, rows, columns, function):
    out, x = np.empty(x.shape, np.float32), x.numpy()
    for top in range(0, x.shape[0], rows):
        for left in range(0, x.shape[1], columns):
            block = np.s_[top : top + rows, left : left + columns]
            out[block] = function(x[block]) if x[block].any() else 0
    return torch.from_numpy(out)


def cast(x, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.clip(x, -largest, largest).astype(np.float32).astype(dtype).astype(np.float32)


def fp8(block, scale=None):
    scale = np.float32(scale or np.abs(block).max() / np.float32(448))
    return cast(block / scale, ml_dtypes.float8_e4m3fn) * scale


def integers(bits, symmetric):
    low, high = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1

    def function(block):
        least, most = (
            (-np.abs(block).max(), np.abs(block).max()) if symmetric else (min(block.min(), 0), max(block.max(), 0))
        )
        scale = np.float32(most - least) / np.float32(high - low)
        zero = np.float32(0) if symmetric else np.rint(low - least / scale)
        return (np.rint(block / scale + zero).clip(low, high) - zero) * scale

    return function


def nvfp4(outer):
    def function(block):
        scale = cast(np.abs(block).max() / np.float32(6) / outer, ml_dtypes.float8_e4m3fn) * outer
        return cast(block / scale, ml_dtypes.float4_e2m1fn) * scale

    return function


@pytest.fixture
def x():
    x = torch.randn(150, 320) * torch.rand(150, 1)
    x[3] = 0
    return x


@pytest.mark.parametrize(("name", "block"), [("fp8", (150, 320)), ("fp8_channel", (1, 320)), ("fp8_block", (128, 128))])
def test_fp8_weights_with_partial_edge_blocks(x, name, block):
    assert_same(qs.quantize(x, name).dequantize(), by_block(x, *block, fp8))


@pytest.mark.parametrize(("name", "block"), [("fp8", (1100, 1024)), ("fp8_block", (128, 128))])
def test_blocks_that_span_chunks_and_tiles(name, block):
    x = torch.randn(1100, 1024) * torch.arange(1100)[:, None]
    assert_same(qs.quantize(x, name).dequantize(), by_block(x, *block, fp8))


@pytest.mark.parametrize("bits", INTEGERS)
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("group", [64, -1])
def test_integer_weights(x, bits, symmetric, group):
    weight = qs.quantize(x, f"int{bits}", group_size=group, symmetric=symmetric)
    assert_same(weight.dequantize(), by_block(x, 1, 320 if group == -1 else group, integers(bits, symmetric)))
    assert weight.nbytes == x.numel() * bits / 8 + x.numel() // (320 if group == -1 else group) * (5 - symmetric)


def test_nvfp4_weights(x):
    assert_same(
        qs.quantize(x, "nvfp4").dequantize(), by_block(x, 1, 16, nvfp4(x.abs().max().numpy() / np.float32(2688)))
    )


@pytest.mark.parametrize(("name", "key"), [("mxfp6_e2m3",) * 2, ("mxfp6_e3m2",) * 2, ("mxfp8", "mxfp8_e4m3")])
def test_mx_weights_and_activations_get_quarks_values(name, key):
    vectors = load_file(VECTORS)
    x, want = vectors["input"][EXACT_ROWS], vectors[f"{key}.even.qdq"][EXACT_ROWS]
    assert_same(qs.quantize(x, name).dequantize(), want)
    assert_same(qs.QuantLinear(qs.quantize(x), activations=name).input_quantizer(x), want)


def test_an_mxfp6_weight_is_the_one_that_quark_exports():
    weight = qs.quantize(load_file(FLOAT / "model.safetensors")[f"{LAYER}.weight"], "mxfp6_e2m3")
    assert_same(weight.dequantize(torch.bfloat16), expected(fixture("quark-mxfp6-e2m3"), "weights")[f"{LAYER}.weight"])


def power_of_two(rule):
    return lambda block: fp8(block, 2.0 ** rule(float(np.abs(block).max())))


@pytest.mark.parametrize(
    ("activations", "block", "function"),
    [
        (Activations(Scheme(E4M3FN, TENSOR), torch.tensor(0.004)), (150, 320), lambda block: fp8(block, 0.004)),
        (Activations(Scheme(E4M3FN, TENSOR)), (150, 320), fp8),
        (Activations(Scheme(E4M3FN, CHANNEL)), (1, 320), fp8),
        (Activations(Scheme(E4M3FN, (1, 128))), (1, 128), fp8),
        (
            Activations(Scheme(E4M3FN, (1, 128), E8M0, "unclipped")),
            (1, 128),
            power_of_two(lambda a: np.ceil(np.log2(a / 448))),
        ),
        (Activations(mx(E4M3FN, "even_as_fp4")), (1, 32), power_of_two(lambda a: np.floor(np.log2(a / 1.75)) + 1 - 8)),
        (Activations(Scheme(INTEGERS[8], CHANNEL)), (1, 320), integers(8, True)),
        (Activations(Scheme(INTEGERS[8], CHANNEL, symmetric=False)), (1, 320), integers(8, False)),
        (
            Activations(
                Scheme(INTEGERS[8], TENSOR, symmetric=False), torch.tensor(0.25), torch.tensor(120, dtype=torch.int8)
            ),
            (150, 320),
            lambda block: (np.rint(block * 4 + 120).clip(-128, 127) - 120) / 4,
        ),
        (Activations(NVFP4, torch.tensor(0.001)), (1, 16), nvfp4(np.float32(0.001))),
    ],
)
def test_activations(x, activations, block, function):
    assert_same(Quantizer(activations)(x.view(3, 50, 320)).view(150, 320), by_block(x, *block, function))


@pytest.mark.parametrize(
    ("element", "before", "after"),
    [
        (E4M3FN, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz),
        (E5M2, ml_dtypes.float8_e5m2, ml_dtypes.float8_e5m2fnuz),
    ],
)
def test_conversion_to_fnuz_keeps_every_value_and_refuses_the_rest(element, before, after):
    every = np.arange(256).astype(np.uint8)
    finite = np.isfinite(every.view(before).astype(np.float32))
    scale = torch.tensor([[40000.0]], dtype=torch.float16)  # twice it does not fit its dtype

    def weight(codes):
        return assemble(Scheme(element, TENSOR), (1, len(codes)), torch.from_numpy(codes)[None], scale)

    assert 0x80 in every[finite]
    want, converted = every[finite].view(before).astype(np.float32) * 40000, weight(every[finite]).to_fnuz()
    stored = qs.QuantLinear(converted).state_dict()
    assert np.array_equal(stored["weight"].numpy().view(after).astype(np.float32)[0] * 80000, want)
    assert np.array_equal(converted.dequantize()[0].numpy(), want)
    for code in every[~finite]:
        with pytest.raises(qs.QuantscopeError, match="NaN or infinite"):
            weight(np.array([code])).to_fnuz()
