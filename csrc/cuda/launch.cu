#include <cuda_runtime.h>

#include <stdexcept>

#include "cuda/kernels.cuh"
#include "cuda/launch.h"

namespace acss {
namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears it, so that the next launch does not report it again
  throw std::runtime_error(std::string("CUDA error in acss: ") + cudaGetErrorString(status));
}

}  // namespace

std::optional<std::string> cuda_obstacle(int device) {
  try {
    cudaFuncAttributes attributes;
    check(cudaSetDevice(device));
    check(cudaFuncGetAttributes(&attributes, gpu::reduce_kernel));
    return std::nullopt;
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

void launch_cuda(int device, uintptr_t stream, uintptr_t launch, int64_t rule, int64_t phase,
                 int64_t storage, int first_chunk, int end_chunk, int blocks) {
  check(cudaSetDevice(device));
  const auto kernel = reinterpret_cast<const void*>(gpu::select_kernel(phase, rule, storage));
  void* arguments[] = {&launch, &first_chunk, &end_chunk};
  check(cudaLaunchKernel(kernel, unsigned(blocks), gpu::kThreads, arguments, 0,
                         reinterpret_cast<cudaStream_t>(stream)));
}

}  // namespace acss
