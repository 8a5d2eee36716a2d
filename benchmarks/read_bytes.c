// The ceiling for a one-row multiply: read the bytes, on every thread, and do nothing with them.
#include <stdint.h>

uint64_t read_bytes(const uint64_t* words, int64_t count, int threads) {
  uint64_t folded = 0;
  // Four streams a thread keep more requests in flight than one does.
  const int64_t quarter = count / 4;
#pragma omp parallel for simd reduction(^ : folded) num_threads(threads)
  for (int64_t i = 0; i < quarter; ++i)
    folded ^= words[i] ^ words[i + quarter] ^ words[i + 2 * quarter] ^ words[i + 3 * quarter];
  return folded;
}
