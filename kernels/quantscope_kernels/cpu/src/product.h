// What the two fused multiplies share: y[m, n] = sum over k of x[m, k] * weight[n, k], plus bias[n].
//
// They are written against an Engine, which is one way of multiplying on one instruction set:
//   Isa                     see vectors.h
//   Operand                 float, or u16 where a 32-bit lane holds two bfloat16 values
//   PARTS                   vectors in one decoded block
//   decode(codes, scale, w) fills w[PARTS], in whichever order is cheapest
//   source(i)               which of the block's 32 inputs belongs at position i of that order
//   madd(a, b, sum)         sum + a * b in each lane, accumulated in float32
// and the register tiles that dot.h and tiled.h describe. The inputs are reordered once, so weights never are.
#pragma once

#include <type_traits>

#include "parallel.h"
#include "vectors.h"

struct Product {
  const void* x;     // [m, k]
  const u8* codes;   // [n, k / 2]
  const u8* scales;  // [n, k / 32]
  const void* bias;  // [n], or null
  void* y;           // [m, n]
  i64 m, n, k;
  Dtype dtype;  // of x, bias and y
  int threads;

  i64 blocks() const { return k / BLOCK; }
};

// 32-bit lanes in one decoded block.
template <class Engine>
constexpr int BLOCK_LANES = Engine::PARTS * Engine::Isa::LANES;

// Writes one block of one row of x in the engine's order, with its lanes `stride` floats apart.
template <class Engine>
QS_INLINE void pack_block(const Product& p, i64 row, i64 block, float* out, i64 stride) {
  using Isa = typename Engine::Isa;
  const i64 start = row * p.k + block * BLOCK;
  if constexpr (std::is_same_v<typename Engine::Operand, u16>) {
    const u16* x = static_cast<const u16*>(p.x) + start;
    QS_UNROLL for (int i = 0; i < BLOCK / 2; ++i)
      store(out + i * stride, u32(x[Engine::source(2 * i)]) | u32(x[Engine::source(2 * i + 1)]) << 16);
  } else {
    float x[BLOCK];
    QS_UNROLL for (int i = 0; i < BLOCK; i += Isa::LANES) store(x + i, load_floats<Isa>(p.x, start + i, p.dtype));
    QS_UNROLL for (int i = 0; i < BLOCK; ++i) out[i * stride] = x[Engine::source(i)];
  }
}

// Calls body(constant) with the compile-time constant in 1..MOST that equals count.
template <int MOST, class Body>
QS_INLINE void with_constant(i64 count, const Body& body) {
  if constexpr (MOST > 1) {
    if (count < MOST) return with_constant<MOST - 1>(count, body);
  }
  body(std::integral_constant<int, MOST>{});
}
