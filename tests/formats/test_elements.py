"""Every code of every element format, against ml_dtypes and gfloat."""

import gfloat
import ml_dtypes
import numpy as np
import pytest
import torch
from gfloat.formats import format_info_ocp_e8m0

from quantscope.formats import elements
from quantscope_kernels import codes, layout
from quantscope_kernels.rounding import round_elements
from support import assert_same

FLOATS = {
    elements.E2M1: ml_dtypes.float4_e2m1fn,
    elements.E2M3: ml_dtypes.float6_e2m3fn,
    elements.E3M2: ml_dtypes.float6_e3m2fn,
    elements.E4M3FN: ml_dtypes.float8_e4m3fn,
    elements.E4M3FNUZ: ml_dtypes.float8_e4m3fnuz,
    elements.E5M2: ml_dtypes.float8_e5m2,
    elements.E5M2FNUZ: ml_dtypes.float8_e5m2fnuz,
}
each_float = pytest.mark.parametrize("element", FLOATS, ids=lambda element: element.name)


def values_of(element):
    return np.arange(1 << element.bits).astype(np.uint8).view(FLOATS[element]).astype(np.float32)


@each_float
def test_every_code_decodes_and_is_known_to_be_finite_or_not(element):
    every, want = torch.arange(1 << element.bits).to(torch.uint8), torch.from_numpy(values_of(element))
    assert_same(codes.decode(element.encoding, codes.pack(every, element.bits), len(every)), want)
    bad = elements.not_finite(element, every)
    assert want.isfinite().all() if bad is None else bad.equal(~want.isfinite())


@each_float
def test_every_value_tie_and_near_tie_rounds_to_the_right_code(element):
    grid = np.unique(values_of(element)[np.isfinite(values_of(element))])
    ties = (grid[1:] + grid[:-1]) / 2
    x = np.concatenate([grid, ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf), grid[[0, -1]] * 9])
    want = x.clip(grid[0], grid[-1]).astype(FLOATS[element]).astype(np.float32)
    got = elements.encode(element, round_elements(torch.from_numpy(x), element.encoding))
    assert np.array_equal(got.numpy().view(FLOATS[element]).astype(np.float32), want)


@pytest.mark.parametrize("bits", elements.INTEGERS)
def test_integers_saturate_and_tie_to_even(bits):
    element, x = elements.INTEGERS[bits], torch.arange(-300, 300) / 2
    stream = codes.pack(elements.encode(element, round_elements(x, element.encoding)), bits)
    want = [min(max(round(value), -(2 ** (bits - 1))), 2 ** (bits - 1) - 1) for value in x.tolist()]
    assert codes.decode(element.encoding, stream, len(x)).tolist() == want


def test_every_e8m0_scale():
    want = torch.tensor([gfloat.decode_float(format_info_ocp_e8m0, code).fval for code in range(256)])
    assert_same(codes.decode_scales(torch.arange(256, dtype=torch.uint8), layout.E8M0), want)


@pytest.mark.parametrize("bits", [2, 3, 4, 6, 8])
@pytest.mark.parametrize("count", [1, 7, 32, 45])
def test_a_stream_is_one_little_endian_integer(bits, count):
    values = torch.randint(1 << bits, (count,), dtype=torch.uint8)
    stream = codes.pack(values, bits)
    number = sum(value << bits * i for i, value in enumerate(values.tolist()))
    assert bytes(stream.tolist()) == number.to_bytes(-(-count * bits // 8), "little")
    assert codes.unpack(stream, bits, count).equal(values)
