// How the CPU loops walk over rows and vectors.
#pragma once

#include "cpu/loops.h"
#include "cpu/vectors.h"

#define ACSS_LAMBDA __attribute__((always_inline))

namespace acss {
namespace {

ACSS_INLINE int64_t smaller(int64_t x, int64_t y) { return x < y ? x : y; }

// Visits each row's part of a run of chunks.
template <class Visitor>
void for_each_span(const Launch& launch, int64_t chunk, int64_t end_chunk, Visitor&& visit) {
  for (int64_t r = row_of_chunk(launch, chunk); chunk < end_chunk; ++r) {
    const Row& row = launch.rows[r];
    const int64_t end = smaller(end_chunk, row.first_chunk + chunks_in(row.size, kCpuChunk));
    visit(r, (chunk - row.first_chunk) * kCpuChunk,
          smaller((end - row.first_chunk) * kCpuChunk, row.size));
    chunk = end;
  }
}

// Visits whole vectors, and then the tail with fewer than kWidth elements.
template <int kWidth, class Visitor>
ACSS_INLINE void for_each_vector(int64_t at, int64_t end, Visitor&& visit) {
  for (; at + kWidth <= end; at += kWidth) visit(at, kWidth);
  if (at < end) visit(at, end - at);
}

template <class Raw, int kWidth>
ACSS_INLINE Vector<Raw, kWidth> read(const void* data, int64_t at, int64_t count) {
  return load<Vector<Raw, kWidth>>(static_cast<const Raw*>(data) + at, count * sizeof(Raw));
}

// The processor's own prefetcher starts afresh on each page, and so falls behind these loops.
template <class Raw>
ACSS_INLINE void prefetch(const void* data, int64_t at) {
  __builtin_prefetch(static_cast<const Raw*>(data) + at + 2048 / sizeof(Raw));
}

template <class Raws>
ACSS_INLINE void write(void* data, int64_t at, int64_t count, Raws raws, bool streams = false) {
  store(static_cast<char*>(data) + at * sizeof raws[0], raws, count * sizeof raws[0], streams);
}

}  // namespace
}  // namespace acss
