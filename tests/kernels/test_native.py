"""Hazards of the C++ kernels: threads, workspaces, and the integer path for one row."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from quantscope.analysis.memory import transient_bytes
from quantscope_kernels import ops
from quantscope_kernels.cpu import loader, native
from support import DTYPES, assert_product, assert_same, decode, mxfp4, random_packed


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_the_fastest_instruction_set_was_built_and_chosen():
    assert native.instruction_set == loader.supported()[0]


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 300, 20000), (4, 70, 9024), (530, 100, 64), (16, 1200, 320), (70, 5, 40000)]
)
def test_sizes_that_cross_workspaces_and_chunks_agree_on_any_thread_count(instruction_set, set_threads, m, n, k):
    codes, scales = random_packed(n, k)
    x, results = torch.randn(m, k).bfloat16(), []
    for threads in (1, 3):
        set_threads(threads)
        results.append(ops.linear(x, mxfp4(codes, scales)))
    assert_product(results[0], x, decode(codes, scales))
    assert results[0].equal(results[1])


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_one_row_is_not_rounded_however_small_an_input_is_beside_its_block(instruction_set, dtype):
    """Each output sees one input, so it must be that input exactly."""
    codes, scales = torch.zeros(256, 128, dtype=torch.uint8), torch.full((256, 8), 127, dtype=torch.uint8)
    index = torch.arange(256)
    codes[index, index // 2] = (2 << 4 * (index % 2)).to(torch.uint8)
    for shift in range(26):
        x = (torch.randn(1, 256).sign() * (1 + torch.rand(1, 256)) * 1024).to(dtype)
        x[0, [5, 250]] *= 2.0 ** -(shift // 2)
        x[0, [5, 250]] *= 2.0 ** -(shift - shift // 2)
        assert_same(ops.linear(x, mxfp4(codes, scales)), x)


@pytest.mark.parametrize("sign", [1, -1])
def test_one_row_of_the_largest_products_does_not_overflow_an_integer(instruction_set, sign):
    codes = torch.tensor([0x77, 0xFF], dtype=torch.uint8)[:, None].repeat(1, 128)
    scales, x = torch.full((2, 8), 127, dtype=torch.uint8), torch.full((1, 256), sign * 1.9921875).bfloat16()
    assert_product(ops.linear(x, mxfp4(codes, scales)), x, decode(codes, scales))


@pytest.mark.parametrize(("scale", "size"), [(1, 1e30), (240, 1e-35), (127, 0.0), (127, 1e35), (100, 2e37)])
def test_one_row_at_the_ends_of_the_range(instruction_set, scale, size):
    codes, scales = random_packed(9, 256)
    codes, scales = codes | 0x22, scales.fill_(scale + 1)  # no weight is subnormal
    x = ((1 + torch.rand(1, 256)) * size).bfloat16()
    assert_product(ops.linear(x, mxfp4(codes, scales)), x, decode(codes, scales))


def test_the_route_for_matrix_units_gives_the_same_product(monkeypatch):
    monkeypatch.setattr(native, "matrix_unit_rows", 32)
    codes, scales = random_packed(1100, 2048)
    x, bias = torch.randn(2, 16, 2048).bfloat16(), torch.randn(1100).bfloat16()
    assert_product(ops.linear(x, mxfp4(codes, scales), bias), x, decode(codes, scales), bias)


@pytest.mark.parametrize(("n", "k"), [(1024, 4096), (256, 14336)])
def test_a_large_batch_needs_under_16_mib_beyond_its_output(n, k):
    codes, scales = random_packed(n, k)
    x = torch.randn(600, k).bfloat16()
    assert 0 < transient_bytes(lambda: ops.linear(x, mxfp4(codes, scales))) - 600 * n * 2 < 16 << 20


def test_python_threads_do_not_share_scratch_memory():
    codes, scales = random_packed(512, 1024)
    inputs = [torch.randn(m, 1024).bfloat16() for m in (1, 3, 40, 1) * 8]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(lambda x: ops.linear(x, mxfp4(codes, scales)), inputs), strict=True):
            assert y.equal(ops.linear(x, mxfp4(codes, scales)))
