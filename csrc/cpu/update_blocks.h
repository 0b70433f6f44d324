// The CPU's update of a part of a row with 8-bit state.
//
// A batch of blocks is decoded into a float32 buffer that stays in the cache, updated there by the
// ordinary loop, and encoded again. One loop that did all three would run out of registers, and
// would wait for each block's extremes before it could encode it.
#pragma once

#include "cpu/update_span.h"

namespace acss {
namespace {

constexpr int kFloatLanes = kVectorBytes / 4;
constexpr int kBatchBlocks = 16;

// Neighbouring blocks. Their elements are counted from the first one's start.
struct Batch {
  int blocks = 0;
  int starts[kBatchBlocks + 1] = {};

  int size() const { return starts[blocks]; }
  int size_of(int block) const { return starts[block + 1] - starts[block]; }

  // The visitor gets each vector's start, its place in the block, and how many of its lanes lie
  // within the batch. A short block's last vector reaches into the next block, which is faster than
  // a partial store, and harmless if the blocks are visited in order.
  template <class Visitor>
  ACSS_INLINE void for_each_vector_of(int block, Visitor&& visit) const {
    const int start = starts[block], length = size_of(block), room = size() - start;
    int place = 0;
    if (length == kBlock) {
#pragma GCC unroll 8
      for (; place < kBlock; place += kFloatLanes) visit(start + place, place, kFloatLanes);
      return;
    }
    for (; place < length && place + kFloatLanes <= room; place += kFloatLanes)
      visit(start + place, place, kFloatLanes);
    if (place < length) visit(start + place, place, room - place);
  }
};

// One state tensor's part of a batch. The functions take a copy, which no store can alias.
struct CodedPart {
  uint8_t* codes;
  uint16_t* scales;
  int scale_stride;
  float* values;
  // Encoding leaves memory idle, so it fetches the weights or gradients of the next batch.
  const char* ahead;
  int ahead_width;  // in bytes

  ACSS_INLINE Floats vector_at(int at) const { return load<Floats>(values + at); }
};

template <bool kIsSquare>
void decode(const CodedPart part, const Batch& batch) {
  for (int block = 0; block < batch.blocks; ++block) {
    const Grid grid(Words{} + part.scales[block * part.scale_stride]);
    batch.for_each_vector_of(block, [&](int at, int, int count) ACSS_LAMBDA {
      const Words codes = sign_extend(read<uint8_t, kFloatLanes>(part.codes, at, count));
      write(part.values, at, kFloatLanes, decoded(codes, grid, kIsSquare));
    });
  }
}

ACSS_INLINE Words packed_extremes(const CodedPart& part, const Batch& batch, int block) {
  Extremes<Words> extremes;
  const int length = batch.size_of(block);
  batch.for_each_vector_of(block, [&](int at, int place, int) ACSS_LAMBDA {
    const Floats x = part.vector_at(at);
    extremes.add(size_bits(place + kFloatLanes <= length ? x : first_lanes(x, length - place)));
  });
  return extremes.packed();
}

template <bool kIsSquare>
void encode(const CodedPart part, const Batch& batch, const uint32_t* dithers) {
  // The grids are chosen together, one in each lane.
  Words extremes[kBatchBlocks];
  uint32_t scales[kBatchBlocks];
  for (int block = 0; block < kBatchBlocks; ++block)
    extremes[block] = block < batch.blocks ? packed_extremes(part, batch, block) : Words{};
  for (int block = 0; block < kBatchBlocks; block += kFloatLanes)
    write(scales, block, kFloatLanes, scale_for(largest_halves(extremes + block), kIsSquare));

  for (int block = 0; block < batch.blocks; ++block) {
    const int start = batch.starts[block];
    __builtin_prefetch(part.codes + batch.size() + start);
    for (int byte = 0; byte < kBlock * part.ahead_width; byte += 64)
      __builtin_prefetch(part.ahead + start * part.ahead_width + byte);
    part.scales[block * part.scale_stride] = uint16_t(scales[block]);
    const Grid grid(Words{} + scales[block]);
    const auto codes_at = [&](int at, int place) ACSS_LAMBDA {
      return encoded(part.vector_at(at), grid, kIsSquare, load<Words>(dithers + place));
    };
    if (batch.size_of(block) == kBlock) {
      for (int place = 0; place < kBlock; place += 4 * kFloatLanes) {
        Words four[4];
        for (int v = 0; v < 4; ++v)
          four[v] = codes_at(start + place + v * kFloatLanes, place + v * kFloatLanes);
        store_lowest_bytes(part.codes + start + place, four);
      }
    } else {
      batch.for_each_vector_of(block, [&](int at, int place, int count) ACSS_LAMBDA {
        write(part.codes, at, count, to_bytes(codes_at(at, place)));
      });
    }
  }
}

// Takes the blocks that start within the span.
template <class Rule, class Storage>
void update_blocks(Updater<Rule, Storage> update, const Lines lines, int64_t begin, int64_t end) {
  constexpr int kCount = kCodedSlotsOf<Rule>;
  // Streaming stores must be aligned.
  if (lines.length % kBlock) update.streams_weights = update.streams_copy = false;
  const Streams row = update.row;
  alignas(64) float values[kCount][kBatchBlocks * kBlock + kFloatLanes];
  alignas(64) uint32_t dithers[kBlock];
  for (uint32_t place = 0; place < kBlock; ++place)
    dithers[place] = dither_at(place, update.k.dither);
  for (int s = 0; s < kCount; ++s) update.row.state[s] = row.state[s] ? values[s] : nullptr;

  int64_t block = lines.blocks_before(begin), in_line = block % lines.blocks * kBlock;
  int64_t first = block / lines.blocks * lines.length + in_line;
  for (const int64_t last = lines.blocks_before(end); block < last;) {
    Batch batch;
    for (; batch.blocks < smaller(kBatchBlocks, last - block); ++batch.blocks) {
      batch.starts[batch.blocks + 1] = batch.size() + int(smaller(kBlock, lines.length - in_line));
      if ((in_line += kBlock) >= lines.length) in_line = 0;
    }
    const int64_t next = first + batch.size();
    CodedPart parts[kCount] = {};
    for (int s = 0; s < kCount; ++s) {
      if (!row.state[s]) continue;
      const int width =
          s ? sizeof(typename Storage::Grad::Raw) : sizeof(typename Storage::Weight::Raw);
      const char* ahead = static_cast<const char*>(s ? row.grad : row.source) + next * width;
      parts[s] = {static_cast<uint8_t*>(row.state[s]) + first,
                  row.scales + block * kCount + s,
                  kCount,
                  values[s],
                  ahead,
                  width};
      (is_square<Rule>(s) ? decode<true> : decode<false>)(parts[s], batch);
    }
    update_span(update, first, next, first);
    for (int s = 0; s < kCount; ++s)
      if (row.state[s])
        (is_square<Rule>(s) ? encode<true> : encode<false>)(parts[s], batch, dithers);
    block += batch.blocks;
    first = next;
  }
}

}  // namespace
}  // namespace acss
