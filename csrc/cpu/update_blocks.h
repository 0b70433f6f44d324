// The CPU's update of a part of a row with 8-bit state.
//
// A block cannot be encoded until its extremes have given its grid, and waiting for that would idle
// the processor. So a batch of blocks waits in float32, and gets its grids together, one in each
// lane. Each is encoded just before the next batch needs its place, which keeps memory busy too.
#pragma once

#include "cpu/update_span.h"

namespace acss {
namespace {

constexpr int kBatch = kVectorBytes / 4;

// This loop has too much arithmetic for the processor to run ahead to its next loads.
template <class Raw>
ACSS_INLINE void prefetch(const void* data, int64_t at) {
  __builtin_prefetch(static_cast<const Raw*>(data) + at + 512);
}

template <class Rule, class Storage>
struct BlockBatch {
  static constexpr int kWidth = Updater<Rule, Storage>::kWidth, kCount = kCodedSlotsOf<Rule>;

  struct Place {
    int64_t block, first, size;
  };
  Place places[kBatch];
  Floats values[kBatch][kCount][kBlock / kWidth];
  Words extremes[kCount][kBatch] = {};
  uint32_t scales[kCount][kBatch];

  // A whole block's parts are known at compile time.
  template <class Visitor>
  static ACSS_INLINE void for_each_part(const Place& place, Visitor&& visit) {
    if (place.size == kBlock) {
#pragma GCC unroll 4
      for (int part = 0; part < kBlock / kWidth; ++part)
        visit(part, place.first + part * kWidth, kWidth);
    } else {
      for_each_vector<kWidth>(0, place.size, [&](int64_t at, int64_t count) ACSS_LAMBDA {
        visit(int(at / kWidth), place.first + at, count);
      });
    }
  }

  ACSS_INLINE void advance(const Updater<Rule, Storage>& update, int index, const Place place) {
    const auto& slots = update.row.state;
    Grid<Words> grids[kCount];
    for (int s = 0; s < kCount; ++s)
      if (slots[s]) grids[s] = Grid(Words(Halves{} + update.row.scales[place.block * kCount + s]));
    Extremes<Words> own[kCount];
    for_each_part(place, [&](int part, int64_t at, int64_t count) ACSS_LAMBDA {
      Floats state[kSlots] = {};
      for (int s = 0; s < kCount; ++s) {
        if (!slots[s]) continue;
        if (part == 0) prefetch<uint8_t>(slots[s], at);
        const Bytes codes = read<uint8_t, sizeof(Bytes)>(slots[s], at, count);
        state[s] = decoded(sign_extend(codes), grids[s], is_square<Rule>(s));
      }
      update(at, count, state);
      prefetch<typename Storage::Weight::Raw>(update.row.source, at);
      prefetch<typename Storage::Grad::Raw>(update.row.grad, at);
      for (int s = 0; s < kCount; ++s) {
        // The lanes beyond a line's end can hold 0/0.
        if (count < kWidth) state[s] = first_lanes(state[s], count);
        own[s].add(size_bits(values[index][s][part] = state[s]));
      }
    });
    for (int s = 0; s < kCount; ++s) extremes[s][index] = own[s].packed();
    places[index] = place;
  }

  ACSS_INLINE void choose_grids() {
    for (int s = 0; s < kCount; ++s)
      store(scales[s], scale_for(largest_halves(extremes[s]), is_square<Rule>(s)), sizeof(Words));
  }

  ACSS_INLINE void encode(const Updater<Rule, Storage>& update, int index) const {
    const Place place = places[index];
#pragma GCC unroll 2
    for (int s = 0; s < kCount; ++s) {
      if (!update.row.state[s] || update.k.is_probe) continue;
      update.row.scales[place.block * kCount + s] = uint16_t(scales[s][index]);
      const Grid grid(Words{} + scales[s][index]);
      for_each_part(place, [&](int part, int64_t at, int64_t count) ACSS_LAMBDA {
        const Words dither = dither_at(lane_numbers() + uint32_t(part * kWidth), update.k.dither);
        const Words codes = encoded(values[index][s][part], grid, is_square<Rule>(s), dither);
        write(update.row.state[s], at, count, to_bytes(codes));
      });
    }
  }
};

// Takes the blocks that start within the span.
template <class Rule, class Storage>
void update_blocks(Updater<Rule, Storage> update, const Lines lines, int64_t begin, int64_t end) {
  // Streaming stores must be aligned.
  if (lines.length % kBlock) update.streams_weights = update.streams_copy = false;
  const int64_t first = lines.blocks_before(begin), count = lines.blocks_before(end) - first;
  int64_t line = first / lines.blocks * lines.length, at = first % lines.blocks * kBlock;
  BlockBatch<Rule, Storage> batch;
  for (int64_t i = 0; i < count + kBatch; ++i) {
    const int index = i & (kBatch - 1);
    if (i >= kBatch) batch.encode(update, index);
    if (i < count) {
      batch.advance(update, index, {first + i, line + at, smaller(kBlock, lines.length - at)});
      if ((at += kBlock) >= lines.length) line += lines.length, at = 0;
    }
    if (index == kBatch - 1) batch.choose_grids();
  }
}

}  // namespace
}  // namespace acss
