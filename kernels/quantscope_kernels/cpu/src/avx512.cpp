// AVX-512 with BF16. One permute looks up a whole vector of weights.
//
// bfloat16 inputs use vdpbf16ps, which accumulates in float32 and reads subnormals (under 2^-126) as zero.
#include "module.h"

#include <immintrin.h>

namespace {

struct Avx512 {
  static constexpr int LANES = 16;
  typedef float Floats __attribute__((vector_size(64)));
  typedef int32_t Ints __attribute__((vector_size(64)));
  typedef u32 Words __attribute__((vector_size(64)));

  static QS_INLINE Floats load_bf16(const u16* p) { return (Floats)((Words)_mm512_cvtepu16_epi32(load<__m256i>(p)) << 16); }
  static QS_INLINE Floats load_f16(const u16* p) { return (Floats)_mm512_cvtph_ps(load<__m256i>(p)); }
  static QS_INLINE void store_f16(u16* p, Floats v) { store(p, _mm512_cvtps_ph((__m512)v, _MM_FROUND_TO_NEAREST_INT)); }
  static QS_INLINE void store_low_halves(u16* p, Words v) { store(p, _mm512_cvtepi32_epi16((__m512i)v)); }
  static QS_INLINE float sum(Floats v) { return _mm512_reduce_add_ps((__m512)v); }
  static QS_INLINE int largest(Ints v) { return _mm512_reduce_max_epi32((__m512i)v); }

  static QS_INLINE Words bytes_to_lanes(const u8* codes) { return (Words)_mm512_cvtepu8_epi32(load<__m128i>(codes)); }

  // The permute reads five bits of each index. The table stands twice, so the fifth need not be cleared.
  static QS_INLINE __m512i look_up_words(__m512i index, const u16* table) {
    return _mm512_permutexvar_epi16(index, _mm512_broadcast_i64x4(load<__m256i>(table)));
  }

  static QS_INLINE void expand(const u8* codes, u8 scale, Dtype dtype, char* out) {
    const Words bytes = bytes_to_lanes(codes);
    u16 words[BLOCK];
    store(words, look_up_words((__m512i)(bytes | bytes << 12), tables.words[dtype == Dtype::f16][scale]));
    if (dtype != Dtype::f32) return store(out, load<Words>(words));
    store(out, load_bf16(words));
    store(out + 64, load_bf16(words + LANES));
  }
};

struct Tiles {
  using Isa = Avx512;
  using Floats = Isa::Floats;
  template <class Self> using OneRow = DotMultiply<Self>;
  static constexpr int DOT_INPUTS = 4, DOT_LIMIT = 8, PANEL_VECTORS = 4;
  static constexpr int dot_rows(int) { return 4; }
  static constexpr int panel_rows(int vectors) { return vectors == 1 ? 16 : 24 / vectors; }
};

struct FloatEngine : Tiles {
  using Operand = float;
  static constexpr int PARTS = 2;
  static constexpr int source(int i) { return i % 16 * 2 + i / 16; }  // low nibbles, then high ones

  static QS_INLINE void decode(const u8* codes, u8 scale, Floats* w) {
    const Isa::Words bytes = Isa::bytes_to_lanes(codes);
    const __m512 table = load<__m512>(tables.f32[scale]);
    w[0] = (Floats)_mm512_permutexvar_ps((__m512i)bytes, table);
    w[1] = (Floats)_mm512_permutexvar_ps((__m512i)(bytes >> 4), table);
  }

  static QS_INLINE Floats madd(Floats a, Floats b, Floats sum) {
    return (Floats)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)sum);
  }
};

struct Bfloat16Engine : Tiles {
  using Operand = u16;
  static constexpr int PARTS = 1;
  static constexpr int source(int i) { return i % 8 * 4 + i / 8; }  // 128-bit quarter q has nibble q of each word

  static QS_INLINE void decode(const u8* codes, u8 scale, Floats* w) {
    const Isa::Words repeated = (Isa::Words)_mm512_broadcast_i32x4(load<__m128i>(codes));
    const Isa::Words shifts = {0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12};
    w[0] = (Floats)Isa::look_up_words((__m512i)(repeated >> shifts), tables.words[0][scale]);
  }

  static QS_INLINE Floats madd(Floats a, Floats b, Floats sum) {
    return (Floats)_mm512_dpbf16_ps((__m512)sum, (__m512bh)a, (__m512bh)b);
  }
};

}  // namespace

QS_MODULE(_avx512, Avx512, FloatEngine, Bfloat16Engine)
