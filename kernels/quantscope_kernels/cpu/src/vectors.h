// Loading and storing vectors of floats as any Dtype, written once with the compiler's vector types.
//
// An instruction set, Isa, provides:
//   LANES, and the vector types Floats, Ints (signed 32-bit) and Words (unsigned 32-bit)
//   load_bf16(p), load_f16(p), store_f16(p, Floats), store_low_halves(p, Words)
//   sum(Floats), largest(Ints)
//   expand(codes, scale, dtype, out): one block, in its natural order
#pragma once

#include "numbers.h"

template <class Isa>
QS_INLINE typename Isa::Floats load_floats(const void* base, i64 index, Dtype dtype) {
  if (dtype == Dtype::f32) return load<typename Isa::Floats>(static_cast<const float*>(base) + index);
  const u16* address = static_cast<const u16*>(base) + index;
  return dtype == Dtype::bf16 ? Isa::load_bf16(address) : Isa::load_f16(address);
}

// Rounds to nearest, ties to even.
template <class Isa>
QS_INLINE void store_floats(void* base, i64 index, Dtype dtype, typename Isa::Floats values) {
  using Words = typename Isa::Words;
  if (dtype == Dtype::f32) return store(static_cast<float*>(base) + index, values);
  u16* address = static_cast<u16*>(base) + index;
  if (dtype == Dtype::f16) return Isa::store_f16(address, values);
  const Words bits = (Words)values, is_nan = (Words)(values != values);
  const Words rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  Isa::store_low_halves(address, (rounded & ~is_nan) | (is_nan & 0x7FC0));
}

// out[index + i] = sums[i] + bias[bias_index + i] for i below count. sums is readable up to a whole vector.
template <class Isa>
QS_INLINE void store_row(void* out, i64 index, Dtype dtype, const float* sums, i64 count, const void* bias,
                         i64 bias_index) {
  using Floats = typename Isa::Floats;
  const i64 size = size_of(dtype);
  i64 i = 0;
  for (; i + Isa::LANES <= count; i += Isa::LANES) {
    Floats values = load<Floats>(sums + i);
    if (bias) values += load_floats<Isa>(bias, bias_index + i, dtype);
    store_floats<Isa>(out, index + i, dtype, values);
  }
  if (i == count) return;
  float edge[Isa::LANES] = {};
  if (bias) std::memcpy(edge, static_cast<const char*>(bias) + (bias_index + i) * size, (count - i) * size);
  store_floats<Isa>(edge, 0, dtype, load<Floats>(sums + i) + load_floats<Isa>(edge, 0, dtype));
  std::memcpy(static_cast<char*>(out) + (index + i) * size, edge, (count - i) * size);
}
