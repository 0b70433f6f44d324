#include "cuda_launch.h"

#include <cooperative_groups.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "cuda_kernels.cuh"

namespace acss {
namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA error in an acss kernel launch: ") + cudaGetErrorString(status));
}

// How many blocks fit on the device at once: the limit of a cooperative launch.
int resident_blocks(int device, gpu::Kernel kernel) {
  static std::mutex mutex;
  static std::map<std::pair<int, gpu::Kernel>, int> known;
  const std::lock_guard<std::mutex> lock(mutex);
  int& blocks = known[{device, kernel}];
  if (!blocks) {
    int multiprocessors = 0, each = 0;
    check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device));
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, gpu::kThreads, 0));
    blocks = multiprocessors * each;
  }
  return blocks;
}

}  // namespace

bool cuda_usable(int device) {
  int cooperative = 0;
  cudaFuncAttributes attributes;
  const bool usable = cudaSetDevice(device) == cudaSuccess &&
                      cudaDeviceGetAttribute(&cooperative, cudaDevAttrCooperativeLaunch, device) == cudaSuccess &&
                      cudaFuncGetAttributes(&attributes, gpu::sums_kernel<FullWidth<float>>) == cudaSuccess;
  cudaGetLastError();
  return usable && cooperative;
}

void launch_cuda(int device, uintptr_t stream, uintptr_t image, int64_t rule, int64_t mode, int64_t dtype,
                 int64_t first_chunk, int64_t end_chunk, bool sums, bool apply) {
  check(cudaSetDevice(device));
  const gpu::Kernel kernel = gpu::select_kernel(rule, mode, dtype, sums, apply);
  const dim3 grid(unsigned(std::min<int64_t>(end_chunk - first_chunk, resident_blocks(device, kernel))));
  void* arguments[] = {&image, &first_chunk, &end_chunk};
  const auto function = reinterpret_cast<const void*>(kernel);
  const auto queue = reinterpret_cast<cudaStream_t>(stream);
  check(sums && apply ? cudaLaunchCooperativeKernel(function, grid, gpu::kThreads, arguments, 0, queue)
                      : cudaLaunchKernel(function, grid, gpu::kThreads, arguments, 0, queue));
}

}  // namespace acss
