// The fused multiply for many rows of input: decode one cache-sized tile of weights, use it for every row.
//
// It computes y transposed. Vectors run along the rows of x, which is packed into panels [k][rows], and single
// weights are broadcast. So decoded weights are used as they lie, and only the smaller x and y are transposed.
//
// From the engine: PANEL_VECTORS, the vectors across a full panel, and panel_rows(vectors), the weight rows
// beside them in registers, which divides TILE_ROWS.
#pragma once

#include "product.h"

constexpr int TILE_ROWS = 96;
constexpr i64 CHUNK_INPUTS = 512;      // at most this many rows of x are packed at a time,
constexpr i64 CHUNK_FLOATS = 2 << 20;  // and at most 8 MiB

template <class Engine>
struct TiledMultiply {
  using Isa = typename Engine::Isa;
  using Floats = typename Isa::Floats;
  static constexpr int LANES = Isa::LANES;
  static constexpr int PANEL = Engine::PANEL_VECTORS * LANES;
  static constexpr int DEPTH = std::min(256, 4096 / PANEL);  // lanes along k: 16 KiB of a panel stays in L1
  static constexpr int TILE_BLOCKS = DEPTH / BLOCK_LANES<Engine>;
  static constexpr int STRIDE = DEPTH + 16;  // between a tile's rows: padded, to spread them over cache sets

  const Product& p;
  const i64 depth = p.blocks() * BLOCK_LANES<Engine>;
  const i64 most_inputs = std::clamp<i64>(CHUNK_FLOATS / depth / PANEL * PANEL, PANEL, CHUNK_INPUTS);
  const i64 chunk = round_up(ceil_div(p.m, ceil_div(p.m, most_inputs)), PANEL);
  const i64 worker_floats = TILE_ROWS * (STRIDE + chunk);
  // Narrower tiles for a small layer, so that every thread gets a few.
  const i64 tile_rows = p.n >= 4 * TILE_ROWS * p.threads ? TILE_ROWS : TILE_ROWS / 2;

  i64 workspace_floats() const { return chunk * depth + p.threads * worker_floats; }

  void run(float* x) const {
    for (i64 first = 0; first < p.m; first += chunk) {
      const i64 inputs = std::min(chunk, p.m - first);
      parallel_ranges(p.blocks(), 2, p.threads, [&](i64 begin, i64 end) { pack(x, first, inputs, begin, end); });
      parallel_for(ceil_div(p.n, tile_rows), p.threads, [&](i64 index, int worker) {
        strip(x, first, inputs, index * tile_rows, x + chunk * depth + worker * worker_floats);
      });
    }
  }

  // The last panel is only as many vectors wide as it needs.
  static i64 panel_width(i64 inputs, i64 start) { return std::min<i64>(PANEL, round_up(inputs - start, LANES)); }

  void pack(float* x, i64 first, i64 inputs, i64 begin, i64 end) const {
    for (i64 start = 0; start < inputs; start += PANEL) {
      const i64 width = panel_width(inputs, start), used = std::min(width, inputs - start);
      for (i64 b = begin; b < end; ++b) {
        float* out = x + start * depth + b * BLOCK_LANES<Engine> * width;
        if (used < width) std::fill_n(out, BLOCK_LANES<Engine> * width, 0.0f);
        for (i64 i = 0; i < used; ++i) pack_block<Engine>(p, first + start + i, b, out + i, width);
      }
    }
  }

  // All of k for the weight rows from `row`. Sums are kept as [panel][weight row][input].
  void strip(const float* x, i64 first, i64 inputs, i64 row, float* tile) const {
    const i64 rows = std::min(tile_rows, p.n - row);
    float* sums = tile + TILE_ROWS * STRIDE;
    std::fill(tile + rows * STRIDE, tile + tile_rows * STRIDE, 0.0f);
    for (i64 block = 0; block < p.blocks(); block += TILE_BLOCKS) {
      const i64 blocks = std::min<i64>(TILE_BLOCKS, p.blocks() - block);
      decode_tile(row, rows, block, blocks, tile);
      for (i64 start = 0; start < inputs; start += PANEL) {
        with_constant<Engine::PANEL_VECTORS>(panel_width(inputs, start) / LANES, [&](auto constant) {
          constexpr int VECTORS = decltype(constant)::value, ROWS = Engine::panel_rows(VECTORS);
          static_assert(TILE_ROWS / 2 % ROWS == 0);
          const float* panel = x + start * depth + block * BLOCK_LANES<Engine> * VECTORS * LANES;
          for (i64 r = 0; r < rows; r += ROWS)
            accumulate<ROWS, VECTORS>(tile + r * STRIDE, panel, blocks * BLOCK_LANES<Engine>, block == 0,
                                      sums + start * TILE_ROWS + r * PANEL);
        });
      }
    }
    float line[TILE_ROWS] = {};
    for (i64 i = 0; i < inputs; ++i) {
      const float* column = sums + i / PANEL * PANEL * TILE_ROWS + i % PANEL;
      for (i64 r = 0; r < rows; ++r) line[r] = column[r * PANEL];
      store_row<Isa>(p.y, (first + i) * p.n + row, p.dtype, line, rows, p.bias, row);
    }
  }

  void decode_tile(i64 row, i64 rows, i64 block, i64 blocks, float* tile) const {
    for (i64 r = 0; r < rows; ++r) {
      const i64 start = (row + r) * p.blocks() + block;
      const u8* codes = p.codes + start * BLOCK_BYTES;
      const u8* scales = p.scales + start;
      // The next tile arrives while this one is multiplied. The hardware does not follow so many rows.
      for (int ahead = 0; ahead < TILE_BLOCKS * BLOCK_BYTES; ahead += 64)
        __builtin_prefetch((const void*)(uintptr_t(codes) + TILE_BLOCKS * BLOCK_BYTES + ahead), 0, 2);
      for (i64 b = 0; b < blocks; ++b) {
        Floats w[Engine::PARTS];
        Engine::decode(codes + b * BLOCK_BYTES, scales[b], w);
        QS_UNROLL for (int part = 0; part < Engine::PARTS; ++part)
          store(tile + r * STRIDE + b * BLOCK_LANES<Engine> + part * LANES, w[part]);
      }
    }
  }

  template <int ROWS, int VECTORS>
  __attribute__((noinline)) static void accumulate(const float* w, const float* x, i64 steps, bool fresh, float* sums) {
    Floats acc[ROWS][VECTORS];
    QS_UNROLL for (int r = 0; r < ROWS; ++r) {
      QS_UNROLL for (int v = 0; v < VECTORS; ++v) acc[r][v] = Floats{};
    }
    _Pragma("GCC unroll 2") for (i64 s = 0; s < steps; ++s, x += VECTORS * LANES) {
      Floats inputs[VECTORS];
      QS_UNROLL for (int v = 0; v < VECTORS; ++v) inputs[v] = load<Floats>(x + v * LANES);
      QS_UNROLL for (int r = 0; r < ROWS; ++r) {
        // Broadcast as an integer: the lane may hold two bfloat16 values rather than a float.
        const Floats weight = (Floats)(typename Isa::Words{} + load<u32>(w + r * STRIDE + s));
        QS_UNROLL for (int v = 0; v < VECTORS; ++v) acc[r][v] = Engine::madd(inputs[v], weight, acc[r][v]);
      }
    }
    QS_UNROLL for (int r = 0; r < ROWS; ++r) {
      QS_UNROLL for (int v = 0; v < VECTORS; ++v) {
        float* out = sums + r * PANEL + v * LANES;
        store(out, fresh ? acc[r][v] : acc[r][v] + load<Floats>(out));
      }
    }
  }
};
