// The work list that every backend walks: a row per tensor, cut into chunks.
// All fields are 8 bytes wide, so that Triton can read the same image as an int64 array.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define ACSS_INLINE __host__ __device__ __forceinline__
#else
// Always inlined: a shared out-of-line copy could come from a wider instruction set's build.
#define ACSS_INLINE inline __attribute__((always_inline))
#endif

namespace acss {

enum Column {
  kParam, kGrad, kProbeGrad, kSaved, kLowBits, kState0, kState1, kState2, kStep, kCarry, kColumns
};
enum Dtype { kFloat32, kFloat64, kBfloat16, kFloat16, kDtypes };
enum Mode { kUpdate, kProbe, kRestore };
enum Stat { kGradNorm, kGradChange, kRatio, kLr, kCapped, kSkipped, kSkipStreak, kStats };

constexpr int kSlots = 3;
constexpr int kOptions = 6;

struct Row {
  void* data[kColumns];  // null where the operand is absent
  int64_t size;
  int64_t first_chunk;
  int64_t group;
  int64_t index;    // position in the caller's lists
  int64_t dtype;
  int64_t aligned;  // every element-wise operand starts on a 16-byte boundary
};

struct Group {
  double lr;
  double sign;       // -1 to maximize
  double decay;      // weight decay added to the gradient
  double decoupled;  // weight decay applied to the weight
  double option[kOptions];
  const void* lr_factor;  // a device scalar that multiplies lr, or null
  int64_t lr_factor_dtype;
};

struct Sums {
  double a, b, c;  // Σg², Σ(g − g′)², Σg(g − g′)
};

struct Launch {
  int64_t rule;
  int64_t mode;
  int64_t from_saved;  // the weights are in kSaved, and kParam holds a probe's point
  int64_t paired;      // there is a g′, so b and c mean something
  int64_t per_tensor;
  int64_t normalize;
  double r_max;        // 0: no ratio
  double max_norm;     // 0: no clipping
  Sums* sums;          // a row per tensor, then their total; null: never skip
  int64_t total_row;
  const double* grad_scale;  // optional factors; a non-finite one skips the step
  const double* lr_scale;
  double* stats;
  Sums* partials;      // one per chunk
  int64_t row_count;
  int64_t group_count;
};

// An empty tensor has one chunk too: its step count still advances.
ACSS_INLINE int64_t chunk_count(int64_t size, int64_t chunk) {
  return size ? (size + chunk - 1) / chunk : 1;
}

ACSS_INLINE int64_t row_of_chunk(const Row* rows, int64_t row_count, int64_t chunk) {
  int64_t low = 0, high = row_count;
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    (rows[middle].first_chunk <= chunk ? low : high) = middle;
  }
  return low;
}

// On a GPU the table is one buffer: the Launch, the Groups, the Rows, then a zeroed arrival
// counter for each row and one for the whole table.
constexpr int64_t kGpuChunk = 8192;

}  // namespace acss
