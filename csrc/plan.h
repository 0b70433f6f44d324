// The layouts that every backend shares: a row for each tensor, a group for each set of options,
// and a launch for each call. Python and Triton get their names and offsets from here.
// Every field is 8 bytes wide, so that Triton can read a record as an array of words.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define ACSS_INLINE __host__ __device__ __forceinline__
#else
// Always inlined: a shared out-of-line copy could come from a wider instruction set's build.
#define ACSS_INLINE inline __attribute__((always_inline))
#endif

// These two keep the names as text too, for the bindings to export.
#define ACSS_ENUM(Name, ...)             \
  enum Name { __VA_ARGS__, k##Name##s }; \
  constexpr const char* k##Name##Names = #__VA_ARGS__
#define ACSS_FIELDS(Type, ...) \
  Type __VA_ARGS__;            \
  static constexpr const char* kFields = #__VA_ARGS__

namespace acss {

// A row's operands. kSaved is the copy of the weights that a probe takes. kScales has the grids of
// 8-bit state. kStep and kMuProduct (NAdam's) hold one number each.
ACSS_ENUM(Column, kParam, kGrad, kProbeGrad, kSaved, kLowBits, kState0, kState1, kState2, kScales,
          kStep, kMuProduct);
ACSS_ENUM(Format, kFloat32, kFloat64, kBfloat16, kFloat16, kInt16, kInt8);
// kProbe saves the weights and then moves them. Its rule is always SGD without momentum.
// kRestore brings the saved weights back.
ACSS_ENUM(Action, kUpdate, kProbe, kRestore);

// On a GPU each of these is a kernel.
ACSS_ENUM(Phase, kReducing, kDeciding, kUpdating);

constexpr int kSlots = 3;  // state tensors of the widest update rule
constexpr int kMaxOptions = 4;
constexpr int kMaxCoefficients = 8;

struct Row {
  void* data[kColumns];  // null where the operand is absent
  int64_t size;
  int64_t first_chunk;
  int64_t group;
  int64_t index;    // the position in the caller's lists, since a GPU's rows are sorted
  int64_t storage;  // an index into AllStorages
  int64_t aligned;  // every element-wise operand starts on a 16-byte boundary
  int64_t line;     // the length of the lines that 8-bit state is cut into
};

struct Group {
  double lr;
  double sign;             // -1 to maximize
  double weight_decay;     // added to the gradient
  double decoupled_decay;  // applied to the weight
  double options[kMaxOptions];
  const void* lr_tensor;  // a scalar on the device that multiplies lr, or null
  int64_t lr_format;
};

struct Sums {
  double a, b, c;  // Σg², Σ(g − g′)², Σg(g − g′)
};

// What `opt.stats` shows. `fed_norm` is the norm of the gradient that the update rule was given.
struct Status {
  ACSS_FIELDS(double, grad_norm, grad_change, ratio, lr, fed_norm, capped, skipped, skip_streak);
};

// What was decided for one row. The update kernels read nothing else of the step.
struct RowStep {
  // The gradient is multiplied by both `prescale` and `gain`, because 1/‖g‖ alone can leave
  // float32's range. The weight is multiplied by `shrink`.
  ACSS_FIELDS(double, moves, prescale, gain, weight_decay, shrink, lr, dither);
  double coefficients[kMaxCoefficients];  // the update rule's
};

// One call. acss_kernels/launch.py describes the fields that a caller chooses.
struct Launch {
  int64_t rule, action, from_saved;
  int64_t reduces;  // `sums` is filled in by this call
  int64_t decides;  // false if the sums are all that is wanted
  int64_t paired;   // there is a g′, of which a missing tensor counts as zero
  int64_t per_tensor, normalize;
  double r_max, max_norm, visible_change;
  Sums* sums;
  int64_t total_row;  // the last row of `sums`
  // These two have the rows of `sums` if `per_tensor`, and else the total alone.
  const Sums* measured;
  double* curvature;
  double* probe_length;
  const double* grad_scale;
  const double* lr_scale;
  Status* status;
  const Row* rows;
  int64_t row_count, group_count, chunk_count;
  Sums* partials;
  RowStep* row_steps;
};

ACSS_INLINE void operator+=(Sums& total, const Sums& part) {
  total.a += part.a;
  total.b += part.b;
  total.c += part.c;
}

// Subtracts before squaring, because the expanded form of b cancels.
template <class Reals>
ACSS_INLINE void accumulate(Reals g, Reals probe_g, Reals& a, Reals& b, Reals& c) {
  const Reals change = g - probe_g;
  a += g * g;
  b += change * change;
  c += g * change;
}

// An empty row has one chunk too, so that every row has a place in the order of chunks.
ACSS_INLINE int64_t chunks_in(int64_t size, int64_t chunk_size) {
  return size ? (size + chunk_size - 1) / chunk_size : 1;
}

ACSS_INLINE int64_t row_of_chunk(const Launch& launch, int64_t chunk) {
  int64_t low = 0, high = launch.row_count;
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    (launch.rows[middle].first_chunk <= chunk ? low : high) = middle;
  }
  return low;
}

// On a GPU each block takes a run of chunks. The runs depend on the table alone, so that sums have
// the same bits on every card.
constexpr int64_t kGpuChunk = 4096;
constexpr int64_t kMaxGpuBlocks = 4096;

ACSS_INLINE int64_t gpu_run_length(int64_t chunks) { return chunks_in(chunks, kMaxGpuBlocks); }

}  // namespace acss
