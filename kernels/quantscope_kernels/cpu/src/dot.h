// The fused multiply for a few rows of input: weights are decoded in registers and never stored.
//
// From the engine: DOT_INPUTS, the most rows of x in one register tile; dot_rows(inputs), the weight rows
// beside them; DOT_LIMIT, the most rows of x for which this beats tiled.h; and OneRow<Engine>, what to run for
// a single row, which is DotMultiply unless the engine knows better.
#pragma once

#include "product.h"

constexpr int DOT_GROUP = 16;  // weight rows whose outputs are stored together

// Calls body(first row, rows) for each group of weight rows, in parallel.
template <class Body>
void for_each_row_group(const Product& p, const Body& body) {
  const int threads = p.m * p.n * p.k < (1 << 16) ? 1 : p.threads;  // less work than waking a thread
  const i64 grain = round_up(ceil_div(1 << 15, p.k), DOT_GROUP);
  parallel_ranges(p.n, grain, threads, [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; row += DOT_GROUP) body(row, std::min<i64>(DOT_GROUP, end - row));
  });
}

// sums[i * DOT_GROUP + r] = (row i of x) . (weight row `row` + r). x is packed as [block][input][lane].
template <class Engine, int ROWS, int INPUTS>
void dot_tile(const Product& p, const float* x, i64 row, float* sums) {
  using Isa = typename Engine::Isa;
  using Floats = typename Isa::Floats;
  constexpr int CHAINS = INPUTS == 1 && Engine::PARTS > 1 ? 2 : 1;  // enough to hide the multiply's latency
  const i64 blocks = p.blocks();
  const u8* codes = p.codes + row * blocks * BLOCK_BYTES;
  const u8* scales = p.scales + row * blocks;
  // The rows after these, fetched in the order of their addresses. Prefetching past the end is harmless.
  const uintptr_t next_codes = uintptr_t(codes) + ROWS * blocks * BLOCK_BYTES;
  const uintptr_t next_scales = uintptr_t(scales) + ROWS * blocks;

  Floats acc[ROWS][INPUTS][CHAINS] = {};
  for (i64 b = 0; b < blocks; ++b, x += INPUTS * BLOCK_LANES<Engine>) {
    __builtin_prefetch((const void*)(next_codes + b * ROWS * BLOCK_BYTES));
    __builtin_prefetch((const void*)(next_scales + b * ROWS));
    QS_UNROLL for (int r = 0; r < ROWS; ++r) {
      Floats w[Engine::PARTS];
      Engine::decode(codes + (r * blocks + b) * BLOCK_BYTES, scales[r * blocks + b], w);
      QS_UNROLL for (int part = 0; part < Engine::PARTS; ++part) {
        QS_UNROLL for (int i = 0; i < INPUTS; ++i) {
          Floats& sum = acc[r][i][part % CHAINS];
          sum = Engine::madd(w[part], load<Floats>(x + i * BLOCK_LANES<Engine> + part * Isa::LANES), sum);
        }
      }
    }
  }
  QS_UNROLL for (int r = 0; r < ROWS; ++r) {
    QS_UNROLL for (int i = 0; i < INPUTS; ++i)
      sums[i * DOT_GROUP + r] = Isa::sum(CHAINS == 2 ? acc[r][i][0] + acc[r][i][CHAINS - 1] : acc[r][i][0]);
  }
}

template <class Engine>
struct DotMultiply {
  const Product& p;

  i64 workspace_floats() const { return p.m * p.blocks() * BLOCK_LANES<Engine>; }

  void run(float* x) const {
    for_each_input_tile([&](i64 first, i64 inputs) {
      float* out = x + first * p.blocks() * BLOCK_LANES<Engine>;
      for (i64 b = 0; b < p.blocks(); ++b)
        for (i64 i = 0; i < inputs; ++i, out += BLOCK_LANES<Engine>) pack_block<Engine>(p, first + i, b, out, 1);
    });
    for_each_row_group(p, [&](i64 row, i64 rows) { group(x, row, rows); });
  }

  template <class Body>
  void for_each_input_tile(const Body& body) const {
    for (i64 first = 0; first < p.m; first += Engine::DOT_INPUTS)
      body(first, std::min<i64>(Engine::DOT_INPUTS, p.m - first));
  }

  void group(const float* x, i64 row, i64 rows) const {
    for_each_input_tile([&](i64 first, i64 inputs) {
      float sums[Engine::DOT_INPUTS * DOT_GROUP] = {};
      const float* tile = x + first * p.blocks() * BLOCK_LANES<Engine>;
      with_constant<Engine::DOT_INPUTS>(inputs, [&](auto constant) {
        constexpr int INPUTS = decltype(constant)::value, ROWS = Engine::dot_rows(INPUTS);
        i64 r = 0;
        for (; r + ROWS <= rows; r += ROWS) dot_tile<Engine, ROWS, INPUTS>(p, tile, row + r, sums + r);
        for (; r < rows; ++r) dot_tile<Engine, 1, INPUTS>(p, tile, row + r, sums + r);
      });
      for (i64 i = 0; i < inputs; ++i)
        store_row<typename Engine::Isa>(p.y, (first + i) * p.n + row, p.dtype, sums + i * DOT_GROUP, rows, p.bias, row);
    });
  }
};
