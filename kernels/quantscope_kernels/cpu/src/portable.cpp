// Any processor: scalar table look-ups, and whatever 128-bit vectors the compiler has.
#include "module.h"

namespace {

struct Portable {
  static constexpr int LANES = 4;
  typedef float Floats __attribute__((vector_size(16)));
  typedef int32_t Ints __attribute__((vector_size(16)));
  typedef u32 Words __attribute__((vector_size(16)));

  static QS_INLINE Floats load_bf16(const u16* p) { return (Floats)(Words{p[0], p[1], p[2], p[3]} << 16); }
  static QS_INLINE Floats load_f16(const u16* p) {
    return Floats{f16_to_float(p[0]), f16_to_float(p[1]), f16_to_float(p[2]), f16_to_float(p[3])};
  }
  static QS_INLINE void store_f16(u16* p, Floats v) {
    for (int i = 0; i < LANES; ++i) store(p + i, float_to_f16(v[i]));
  }
  static QS_INLINE void store_low_halves(u16* p, Words v) {
    for (int i = 0; i < LANES; ++i) store(p + i, u16(v[i]));
  }
  static QS_INLINE float sum(Floats v) { return (v[0] + v[2]) + (v[1] + v[3]); }
  static QS_INLINE int largest(Ints v) { return std::max({v[0], v[1], v[2], v[3]}); }

  template <class T>
  static QS_INLINE void look_up(const u8* codes, const T* table, char* out) {
    QS_UNROLL for (int i = 0; i < BLOCK; ++i) store(out + i * sizeof(T), table[codes[i / 2] >> i % 2 * 4 & 15]);
  }

  static QS_INLINE void expand(const u8* codes, u8 scale, Dtype dtype, char* out) {
    if (dtype == Dtype::f32) return look_up(codes, tables.f32[scale], out);
    look_up(codes, tables.words[dtype == Dtype::f16][scale], out);
  }
};

struct Engine {
  using Isa = Portable;
  using Floats = Isa::Floats;
  using Operand = float;
  template <class Self> using OneRow = DotMultiply<Self>;
  static constexpr int PARTS = 8, DOT_INPUTS = 4, DOT_LIMIT = 4, PANEL_VECTORS = 2;
  static constexpr int dot_rows(int) { return 2; }
  static constexpr int panel_rows(int vectors) { return 8 / vectors; }
  static constexpr int source(int i) { return i; }

  static QS_INLINE void decode(const u8* codes, u8 scale, Floats* w) {
    const float* table = tables.f32[scale];
    QS_UNROLL for (int part = 0; part < PARTS; ++part) {
      const u8 a = codes[2 * part], b = codes[2 * part + 1];
      w[part] = Floats{table[a & 15], table[a >> 4], table[b & 15], table[b >> 4]};
    }
  }

  static QS_INLINE Floats madd(Floats a, Floats b, Floats sum) { return sum + a * b; }
};

}  // namespace

QS_MODULE(_portable, Portable, Engine, Engine)
