// AVX2 with FMA and F16C. Byte shuffles look up each weight's two bfloat16 bytes; products are float32.
#include "module.h"

#include <immintrin.h>

#include "avx2_row.h"

namespace {

struct Avx2 {
  static constexpr int LANES = 8;
  typedef float Floats __attribute__((vector_size(32)));
  typedef int32_t Ints __attribute__((vector_size(32)));
  typedef u32 Words __attribute__((vector_size(32)));

  static QS_INLINE Floats widen_bf16(__m128i halves) { return (Floats)_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16); }
  static QS_INLINE Floats load_bf16(const u16* p) { return widen_bf16(load<__m128i>(p)); }
  static QS_INLINE Floats load_f16(const u16* p) { return _mm256_cvtph_ps(load<__m128i>(p)); }
  static QS_INLINE void store_f16(u16* p, Floats v) { store(p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
  static QS_INLINE void store_low_halves(u16* p, Words v) {
    store(p, _mm_packus_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1)));
  }

  static QS_INLINE float sum(Floats v) {
    __m128 s = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    s += _mm_movehl_ps(s, s);
    return s[0] + s[1];
  }

  static QS_INLINE int largest(Ints v) {
    __m128i m = _mm_max_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
    m = _mm_max_epi32(m, _mm_shuffle_epi32(m, 0x4E));
    return _mm_cvtsi128_si32(_mm_max_epi32(m, _mm_shuffle_epi32(m, 0xB1)));
  }

  static QS_INLINE __m256i twice(const u8* p) { return _mm256_broadcastsi128_si256(load<__m128i>(p)); }

  // 16-bit values for the codes in `index`: of bytes 0-7 of each 128-bit half in `first`, of 8-15 in `second`.
  static QS_INLINE void look_up(__m256i index, const Tables::Planes& planes, __m256i& first, __m256i& second) {
    index = _mm256_and_si256(index, _mm256_set1_epi8(15));
    const __m256i low = _mm256_shuffle_epi8(twice(planes.low), index);
    const __m256i high = _mm256_shuffle_epi8(twice(planes.high), index);
    first = _mm256_unpacklo_epi8(low, high);
    second = _mm256_unpackhi_epi8(low, high);
  }

  static QS_INLINE void expand(const u8* codes, u8 scale, Dtype dtype, char* out) {
    // Arranged so that look_up's interleaving leaves the values in their natural order.
    const __m256i spread = _mm256_permute4x64_epi64(_mm256_cvtepu8_epi16(load<__m128i>(codes)), 0xD8);
    __m256i halves[2];
    look_up(_mm256_or_si256(spread, _mm256_slli_epi16(spread, 4)), tables.planes[dtype == Dtype::f16][scale],
            halves[0], halves[1]);
    QS_UNROLL for (int h = 0; h < 2; ++h) {
      if (dtype == Dtype::f32) {
        store(out + 64 * h, widen_bf16(_mm256_castsi256_si128(halves[h])));
        store(out + 64 * h + 32, widen_bf16(_mm256_extracti128_si256(halves[h], 1)));
      } else {
        store(out + 32 * h, halves[h]);
      }
    }
  }
};

struct Engine {
  using Isa = Avx2;
  using Floats = Isa::Floats;
  using Operand = float;
  template <class Self> using OneRow = IntegerRowMultiply<Self>;
  static constexpr int PARTS = 4, DOT_INPUTS = 4, DOT_LIMIT = 5, PANEL_VECTORS = 2;
  static constexpr int dot_rows(int) { return 2; }
  static constexpr int panel_rows(int vectors) { return 12 / vectors; }

  // Lanes 0-3 come from low nibbles and 4-7 from high ones; part p takes every other byte.
  static constexpr int source(int i) {
    const int part = i / 8, lane = i % 8, byte = part / 2 * 8 + lane % 4 * 2 + part % 2;
    return 2 * byte + lane / 4;
  }

  static QS_INLINE void decode(const u8* codes, u8 scale, Floats* w) {
    __m256i halves[2];
    const __m256i nibbles = _mm256_srlv_epi32(Isa::twice(codes), _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4));
    Isa::look_up(nibbles, tables.planes[0][scale], halves[0], halves[1]);
    QS_UNROLL for (int h = 0; h < 2; ++h) {
      w[2 * h] = (Floats)((Isa::Words)halves[h] << 16);
      w[2 * h + 1] = (Floats)((Isa::Words)halves[h] & 0xFFFF0000);
    }
  }

  static QS_INLINE Floats madd(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }
};

}  // namespace

QS_MODULE(_avx2, Avx2, Engine, Engine)
