// Launches the CUDA kernels. Declared without CUDA's types, for the bindings.
#pragma once

#include <cstdint>

namespace acss {

// Whether the driver can run this build's kernels on the device, which must be current.
bool cuda_usable(int device);

void launch_cuda(int device, uintptr_t stream, uintptr_t image, int64_t rule, int64_t mode, int64_t dtype,
                 int64_t first_chunk, int64_t end_chunk, bool sums, bool apply);

}  // namespace acss
