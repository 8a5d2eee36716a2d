// Scalar number formats, and the table that turns an MXFP4 code and its scale into a value.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#define QS_INLINE inline __attribute__((always_inline))
#define QS_UNROLL _Pragma("GCC unroll 32")

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using i64 = int64_t;

constexpr int BLOCK = 32;        // values that share a scale
constexpr int BLOCK_BYTES = 16;  // their packed size

enum class Dtype : int { f32 = 0, bf16 = 1, f16 = 2 };  // as in native.py

constexpr i64 size_of(Dtype dtype) { return dtype == Dtype::f32 ? 4 : 2; }
constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
constexpr i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

template <class To, class From>
QS_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
QS_INLINE T load(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
QS_INLINE void store(void* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

inline float f16_to_float(u16 half) {
  const u32 magnitude = u32(half & 0x7FFF) << 13;
  const u32 bits = magnitude >= 0x0F800000 ? magnitude | 0x7F800000  // infinity or NaN
                                           : bit_cast<u32>(bit_cast<float>(magnitude) * 0x1p112f);
  return bit_cast<float>(bits | u32(half & 0x8000) << 16);
}

inline u16 float_to_f16(float value) {
  const u32 sign = bit_cast<u32>(value) >> 16 & 0x8000, bits = bit_cast<u32>(value) & 0x7FFFFFFF;
  if (bits > 0x7F800000) return 0x7E00;
  if (bits >= 0x47800000) return u16(sign | 0x7C00);
  // A subnormal's step, 2^-24, is the last bit of a float near 0.5: let the addition round.
  if (bits < 0x38800000) return u16(sign | (bit_cast<u32>(bit_cast<float>(bits) + 0.5f) - 0x3F000000));
  return u16(sign | (bits - 0x38000000 + 0xFFF + (bits >> 13 & 1)) >> 13);
}

// The value of an e8m0 byte. Byte 0 is a float32 subnormal, and 255 is NaN.
QS_INLINE float e8m0_to_float(u32 byte) {
  return bit_cast<float>(byte == 0 ? 0x00400000u : byte == 255 ? 0x7FC00000u : byte << 23);
}

// Row s holds the 16 values that a block with scale byte s can take, so applying the scale costs nothing.
// They are all exact in bfloat16.
struct Tables {
  struct Planes {
    u8 low[16], high[16];  // the two bytes of each 16-bit value, for byte shuffles
  };
  alignas(64) float f32[256][16];
  alignas(64) u16 words[2][256][16];  // [is float16][scale][code]
  alignas(64) Planes planes[2][256];

  void fill() {
    constexpr float magnitudes[8] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    for (int scale = 0; scale < 256; ++scale) {
      for (int code = 0; code < 16; ++code) {
        const float value = (code & 8 ? -magnitudes[code & 7] : magnitudes[code]) * e8m0_to_float(scale);
        f32[scale][code] = value;
        words[0][scale][code] = u16(bit_cast<u32>(value) >> 16);
        words[1][scale][code] = float_to_f16(value);
        for (int half = 0; half < 2; ++half) {
          planes[half][scale].low[code] = u8(words[half][scale][code]);
          planes[half][scale].high[code] = u8(words[half][scale][code] >> 8);
        }
      }
    }
  }
};

static Tables tables;
