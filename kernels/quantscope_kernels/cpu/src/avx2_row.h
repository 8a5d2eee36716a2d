// The fused multiply for one row of 16-bit input on AVX2, in integers and without rounding the input.
//
// Widening every weight to float32 costs more than multiplying it. Twice an e2m1 value is a small integer, so
// vpmaddubsw can take 32 of them as they are. Each block of x is written as integers of 22 bits times one power of
// two, and each integer as three signed bytes. That is exact for all but the rare input that is thousands of times
// smaller than its block's largest. What those leave over is multiplied in float32, one by one.
#pragma once

#include <immintrin.h>

#include "dot.h"

template <class Engine>
struct IntegerRowMultiply {
  using Isa = typename Engine::Isa;
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  using Words = typename Isa::Words;
  static constexpr int STEP = 4;     // blocks at a time, one in each 64-bit quarter of a vector
  static constexpr int OFFSET = 12;  // added to twice each element, since vpmaddubsw wants one side unsigned
  static constexpr int MOST_LEFTOVERS = 256;

  struct Step {
    int8_t digits[3][4][32];  // [least significant first][which quarter of each block's codes][byte]
    u32 offsets[8];           // what OFFSET adds to each lane's sum
    float units[8];           // the value of 1 in each lane's sum
  };
  struct Leftovers {
    i64 count = 0;
    i64 index[MOST_LEFTOVERS];
    float value[MOST_LEFTOVERS];
  };

  const Product& p;
  const i64 steps = ceil_div(p.blocks(), STEP);

  i64 workspace_floats() const { return std::max<i64>(p.k, steps * sizeof(Step) / sizeof(float)); }

  // Whatever integers do not suit, infinities and NaN included, goes to the float32 loop.
  void run(float* workspace) const {
    Step* x = reinterpret_cast<Step*>(workspace);
    Leftovers leftovers;
    const bool suits = p.dtype != Dtype::f32 && p.blocks() >= STEP && split_input(x, leftovers);
    if (!suits || !multiply(x, leftovers)) DotMultiply<Engine>{p}.run(workspace);
  }

  // A last, partial step is moved back to end with the row. The blocks that it repeats meet zeros.
  i64 first_block(i64 step) const { return std::min(step * STEP, p.blocks() - STEP); }

  bool split_input(Step* x, Leftovers& leftovers) const {
    std::memset(x, 0, steps * sizeof(Step));
    for (i64 block = 0; block < p.blocks(); ++block) {
      const i64 place = block - first_block(block / STEP);
      if (!split_block(block, x[block / STEP], place % 2 * 2 + place / 2, leftovers)) return false;
    }
    return true;
  }

  bool split_block(i64 block, Step& step, i64 quarter, Leftovers& leftovers) const {
    Floats values[4];
    Ints peak = {};
    QS_UNROLL for (int i = 0; i < 4; ++i) {
      values[i] = load_floats<Isa>(p.x, block * BLOCK + 8 * i, p.dtype);
      peak = (Ints)_mm256_max_epi32((__m256i)peak, (__m256i)((Ints)values[i] & 0x7FFFFFFF));
    }
    const int exponent = std::max(Isa::largest(peak) >> 23, 23);
    if (exponent == 255) return false;
    const float unit = e8m0_to_float(exponent - 21), inverse = e8m0_to_float(254 - (exponent - 21));

    int32_t whole[BLOCK];
    QS_UNROLL for (int i = 0; i < 4; ++i) {
      const __m256i truncated = _mm256_cvttps_epi32(values[i] * inverse);
      store(whole + 8 * i, truncated);
      const Floats rest = values[i] - _mm256_cvtepi32_ps(truncated) * unit;
      for (int lanes = _mm256_movemask_ps((Floats)(rest != 0)); lanes; lanes &= lanes - 1) {
        if (leftovers.count == std::min<i64>(MOST_LEFTOVERS, p.blocks() / 2)) return false;
        leftovers.index[leftovers.count] = block * BLOCK + 8 * i + __builtin_ctz(lanes);
        leftovers.value[leftovers.count++] = rest[__builtin_ctz(lanes)];
      }
    }
    u32 sums[2] = {};
    QS_UNROLL for (int i = 0; i < BLOCK; ++i) {
      const u32 digits = u32(whole[i] + 0x8080) ^ 0x8080;  // three signed bytes that add up to it
      QS_UNROLL for (int d = 0; d < 3; ++d)
        step.digits[d][i / 16 * 2 + i % 2][quarter * 8 + i / 2 % 8] = int8_t(digits >> 8 * d);
      sums[i / 8 % 2] += u32(whole[i]);
    }
    for (int half = 0; half < 2; ++half) {
      step.offsets[2 * quarter + half] = OFFSET * sums[half];
      step.units[2 * quarter + half] = unit / 2;
    }
    return true;
  }

  // Returns whether every sum was finite.
  bool multiply(const Step* x, const Leftovers& leftovers) const {
    std::atomic<bool> finite{true};
    for_each_row_group(p, [&](i64 row, i64 rows) {
      float sums[DOT_GROUP] = {};
      for (i64 r = 0; r < rows; ++r) {
        sums[r] = dot(x, leftovers, row + r);
        if (!std::isfinite(sums[r])) finite = false;
      }
      store_row<Isa>(p.y, row, p.dtype, sums, rows, p.bias, row);
    });
    return finite;
  }

  QS_INLINE float dot(const Step* x, const Leftovers& leftovers, i64 row) const {
    const i64 blocks = p.blocks();
    const u8* codes = p.codes + row * blocks * BLOCK_BYTES;
    const u8* scales = p.scales + row * blocks;
    Floats acc = {};
    i64 block = 0;
    for (; block + STEP <= blocks; block += STEP) acc = add_step(*x++, codes + block * BLOCK_BYTES, scales + block, acc);
    if (block < blocks) acc = add_step(*x, codes + (blocks - STEP) * BLOCK_BYTES, scales + blocks - STEP, acc);
    float sum = Isa::sum(acc);
    for (i64 i = 0; i < leftovers.count; ++i) {
      const uint64_t k = leftovers.index[i];
      sum += leftovers.value[i] * tables.f32[scales[k / BLOCK]][codes[k / 2] >> k % 2 * 4 & 15];
    }
    return sum;
  }

  static QS_INLINE Floats add_step(const Step& x, const u8* codes, const u8* scales, Floats acc) {
    __builtin_prefetch((const void*)(uintptr_t(codes) + 3072));
    // The first 8 bytes of blocks 0, 2, 1 and 3; then their last 8.
    const __m256i halves[2] = {_mm256_blend_epi32(load<__m256i>(codes), load<__m256i>(codes + 24), 0xCC),
                               _mm256_blend_epi32(load<__m256i>(codes + 8), load<__m256i>(codes + 32), 0xCC)};
    const __m256i elements = _mm256_broadcastsi128_si256(  // twice each, plus OFFSET
        _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0));

    // Eight products of at most 24 * 128 fit in 16 bits.
    __m256i sums[3] = {};
    QS_UNROLL for (int j = 0; j < 4; ++j) {
      const __m256i nibbles = j % 2 ? _mm256_srli_epi16(halves[j / 2], 4) : halves[j / 2];
      const __m256i w = _mm256_shuffle_epi8(elements, nibbles & _mm256_set1_epi8(15));
      QS_UNROLL for (int d = 0; d < 3; ++d)
        sums[d] = _mm256_add_epi16(sums[d], _mm256_maddubs_epi16(w, load<__m256i>(x.digits[d][j])));
    }
    const auto widened = [&](int d, short factor) { return (Words)_mm256_madd_epi16(sums[d], _mm256_set1_epi16(factor)); };
    const Words total = (widened(0, 1) - load<Words>(x.offsets)) + widened(1, 256) + (widened(2, 1) << 16);

    // Byte 0 needs the subnormal 2^-127. Byte 255 comes out infinite, which sends the product to the float32 loop.
    const Words spread = Words{0, 0, 2, 2, 1, 1, 3, 3} | 0x80808000;
    const Words bytes = (Words)_mm256_shuffle_epi8((__m256i)(Words{} + load<u32>(scales)), (__m256i)spread);
    const Floats scale = (Floats)_mm256_max_epi32((__m256i)(bytes << 23), _mm256_set1_epi32(1 << 22));
    return _mm256_fmadd_ps(_mm256_cvtepi32_ps((__m256i)total) * load<Floats>(x.units), scale, acc);
  }
};
