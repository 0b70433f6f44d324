// Launches the CUDA kernels. Declared without CUDA's types, for the bindings.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace acss {

// Why the driver cannot run this build's kernels on the device, which must be current.
std::optional<std::string> cuda_obstacle(int device);

// `launch` is the address of the launch and its groups on the device.
void launch_cuda(int device, uintptr_t stream, uintptr_t launch, int64_t rule, int64_t phase,
                 int64_t storage, int first_chunk, int end_chunk, int blocks);

}  // namespace acss
