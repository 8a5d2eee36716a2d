"""Every implementation of the three operations, against oracles."""

import pytest
import torch
from safetensors.torch import load_file

from quantscope import QuantscopeError
from quantscope_kernels import ops
from support import (
    DTYPES,
    RULES,
    VECTORS,
    assert_product,
    assert_same,
    decode,
    mxfp4,
    mxfp4_rounding,
    random_packed,
    round_to_mxfp4,
)

pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")  # the interpreter's numpy
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def poisoned(tensor, device):
    """The tensor, at an odd address between bytes that are NaN as a scale and as a float."""
    edge = 65 * tensor.itemsize
    memory = torch.full((tensor.nbytes + 2 * edge,), 255, dtype=torch.uint8, device=device)
    return memory[edge:-edge].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@each_dtype
def test_every_code_under_every_scale_dequantizes_exactly(device, dtype):
    codes = torch.arange(256, dtype=torch.uint8).repeat(256, 1)
    scales = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 16)
    assert_same(
        ops.dequantize(mxfp4(codes.to(device), scales.to(device)), dtype), decode(codes, scales).float().to(dtype)
    )


@each_dtype
@pytest.mark.parametrize("k", [32, 96, 160, 576])
@pytest.mark.parametrize(
    ("m", "n"), [(1, 1), (1, 37), (2, 19), (3, 16), (5, 70), (8, 7), (17, 101), (50, 49), (131, 33)]
)
def test_odd_sizes_with_poisoned_padding(device, dtype, m, n, k):
    codes, scales = random_packed(n, k)
    x, bias = torch.randn(m, k).to(dtype), torch.randn(n).to(dtype) if m % 2 else None
    weight = mxfp4(codes, scales).map(lambda tensor: poisoned(tensor, device))
    y = ops.linear(poisoned(x, device), weight, None if bias is None else poisoned(bias, device))
    assert y.dtype is dtype
    assert_product(y, x, decode(codes, scales), bias)


@each_dtype
@pytest.mark.parametrize("m", [1, 4, 20])
def test_an_outlier_does_not_wipe_out_its_neighbours(device, dtype, m):
    """Rounding the input by blocks would lose the small values, which are all that these weights see."""
    codes, scales = random_packed(24, 512)
    x = (torch.randn(m, 512) / 100).to(dtype)
    x[:, 70] = 30000
    codes[:, 35] &= 0xF0
    y = ops.linear(x.to(device), mxfp4(codes.to(device), scales.to(device)))
    assert_product(y, x, decode(codes, scales))


@pytest.mark.parametrize("m", [1, 3, 20])
def test_a_nan_scale_or_input_reaches_only_its_own_outputs(device, m):
    codes, scales = random_packed(20, 256)
    scales[7, 3] = 255
    x = torch.randn(m, 256).bfloat16()
    y = ops.linear(x.to(device), mxfp4(codes.to(device), scales.to(device))).cpu()
    assert y.isnan().equal(torch.arange(20).eq(7).expand(m, 20))
    x[0, 200] = torch.nan
    y = ops.linear(x.to(device), mxfp4(codes.to(device), scales.to(device))).cpu()
    assert y[0].isnan().all()
    assert y[1:, :7].isfinite().all()


@each_dtype
@pytest.mark.parametrize("rule", RULES)
def test_activation_rounding_is_exact_on_hard_inputs(device, dtype, rule):
    x = load_file(VECTORS)["input"].clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
    got = ops.fake_quantize(poisoned(x, device), mxfp4_rounding(rule))
    assert_same(got, round_to_mxfp4(x, rule).to(dtype))
    assert not got[got == 0].signbit().any()


@each_dtype
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_activation_rounding_does_not_hide_a_value_that_is_not_finite(device, dtype, value):
    x = torch.randn(3, 96).to(dtype)
    want = round_to_mxfp4(x).to(dtype)
    x[1, 40], want[1, 32:64] = value, torch.nan
    assert_same(ops.fake_quantize(x.to(device), mxfp4_rounding()), want)


@pytest.mark.parametrize(
    "change",
    [
        {"x": torch.zeros(2, 32)},
        {"x": torch.zeros(2, 64, dtype=torch.float64)},
        {"x": torch.zeros(2, 64, device="meta")},
        {"x": torch.zeros(())},
        {"codes": torch.zeros(7, 32, dtype=torch.uint8)},
        {"codes": torch.zeros(8, 32)},
        {"scales": torch.zeros(8, 1, dtype=torch.uint8)},
        {"scales": torch.zeros(16, dtype=torch.uint8)},
        {"codes": torch.zeros(32, 8, dtype=torch.uint8).T},
        {"bias": torch.zeros(7)},
    ],
)
def test_bad_arguments_never_reach_a_pointer(change):
    codes, scales = random_packed(8, 64)
    given = {"x": torch.zeros(2, 64), "codes": codes, "scales": scales, "bias": None} | change
    with pytest.raises(QuantscopeError, match="Expected"):
        ops.linear(given["x"], mxfp4(given["codes"], given["scales"], 64), given["bias"])
