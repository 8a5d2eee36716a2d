// The two operations that treat each block on its own: dequantizing, and MXFP4 rounding of activations.
#pragma once

#include "parallel.h"
#include "vectors.h"

template <class Isa>
void dequantize(const u8* codes, const u8* scales, void* out, i64 blocks, Dtype dtype, int threads) {
  parallel_ranges(blocks, 2048, threads, [=](i64 begin, i64 end) {
    for (i64 b = begin; b < end; ++b)
      Isa::expand(codes + b * BLOCK_BYTES, scales[b], dtype, static_cast<char*>(out) + b * BLOCK * size_of(dtype));
  });
}

// Quantizes one block and dequantizes it again. rounding.py explains `carry` and the rounding.
template <class Isa>
QS_INLINE void fake_quantize_block(const void* x, void* out, i64 start, Dtype dtype, u32 carry) {
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  constexpr int PARTS = BLOCK / Isa::LANES;
  constexpr int MAGNITUDE = 0x7FFFFFFF, EXPONENT = 0x7F800000, ONE = 0x3F800000, SIX = 0x40C00000;
  const auto larger = [](Ints a, Ints b) { return a > b ? a : b; };

  // Magnitudes compare as integers, which puts NaN above everything.
  Ints bits[PARTS], peak = {};
  QS_UNROLL for (int p = 0; p < PARTS; ++p) {
    bits[p] = (Ints)load_floats<Isa>(x, start + p * Isa::LANES, dtype);
    peak = larger(peak, bits[p] & MAGNITUDE);
  }
  const u32 amax = u32(Isa::largest(peak));
  const u32 byte = std::max((amax + carry) >> 23, 2u) - 2;
  const float scale = e8m0_to_float(amax >= u32(EXPONENT) ? 255 : byte);
  const float inverse = e8m0_to_float(254 - std::min(byte, 253u));

  QS_UNROLL for (int p = 0; p < PARTS; ++p) {
    const Ints scaled = (Ints)((Floats)(bits[p] & MAGNITUDE) * inverse), six = Ints{} + SIX;
    const Ints clamped = scaled < six ? scaled : six;
    const Floats shifter = (Floats)(larger(clamped & EXPONENT, Ints{} + ONE) + (22 << 23));
    const Floats rounded = ((Floats)clamped + shifter) - shifter;
    const Floats element = (Floats)((Ints)rounded | (bits[p] & ~MAGNITUDE)) + 0.0f;  // -0 becomes +0
    store_floats<Isa>(out, start + p * Isa::LANES, dtype, element * scale);
  }
}

template <class Isa>
void fake_quantize(const void* x, void* out, i64 blocks, Dtype dtype, u32 carry, int threads) {
  parallel_ranges(blocks, 512, threads, [=](i64 begin, i64 end) {
    for (i64 b = begin; b < end; ++b) fake_quantize_block<Isa>(x, out, b * BLOCK, dtype, carry);
  });
}
