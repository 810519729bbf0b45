// Launch limits, and the kernels that nvcc built into PyTorch. Those are counted but never run.
#include <cstdio>
#include <cstring>
#include <unordered_map>

#include "driver.h"

namespace {

auto& kernel_names = immortal<std::unordered_map<const void*, const char*>>();

// What stands between the angle brackets of `kernel<<<...>>>(...)`.
struct CallConfiguration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  cudaStream_t stream;
};
thread_local CallConfiguration pushed;

void warn_once_of_missing_values(const char* name) {
  static auto& told = immortal<std::set<const char*>>();
  bool only_waits = strstr(name, "spin_kernel");
  if (!only_waits && told.insert(name).second) {
    warn("computes nothing: " + std::string(name).substr(0, 120));
  }
}

bool is_within(unsigned size, unsigned limit) { return size >= 1 && size <= limit; }

}  // namespace

cudaError_t submit_kernel(const char* name, dim3 grid, dim3 block, size_t shared_bytes,
                          size_t allowed_shared_bytes, cudaStream_t stream) {
  unsigned threads = block.x * block.y * block.z;
  bool grid_fits = is_within(grid.x, kMaxGrid[0]) && is_within(grid.y, kMaxGrid[1]) &&
                   is_within(grid.z, kMaxGrid[2]);
  if (grid_fits && threads <= kMaxThreads && shared_bytes <= allowed_shared_bytes) {
    return submit(stream, name);
  }
  char reason[300];
  snprintf(reason, sizeof reason,
           "invalid launch of %.120s: grid %u x %u x %u, %u threads, %zu of %zu shared bytes", name,
           grid.x, grid.y, grid.z, threads, shared_bytes, allowed_shared_bytes);
  return raise_error(cudaErrorInvalidConfiguration, reason);
}

extern "C" {

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t shared_bytes,
                             cudaStream_t stream) {
  std::lock_guard lock(state_mutex);
  const char* name = kernel_names.try_emplace(kernel, "?").first->second;
  if (should_compute()) warn_once_of_missing_values(name);
  return submit_kernel(name, grid, block, shared_bytes, device().shared_bytes, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** parameters) {
  return cudaLaunchKernel(kernel, config->gridDim, config->blockDim, parameters,
                          config->dynamicSmemBytes, config->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = kMaxThreads;
  attributes->binaryVersion = attributes->ptxVersion = device().architecture;
  attributes->numRegs = 32;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* count, const void*, int,
                                                                   size_t, unsigned) {
  *count = 2;
  return cudaSuccess;
}

// nvcc generates the calls of the rest.

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name) {
  kernel_names[kernel] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                     cudaStream_t stream) {
  pushed = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                       cudaStream_t* stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_bytes = pushed.shared_bytes;
  *stream = pushed.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** parameters,
                               size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, parameters, shared_bytes, stream);
}
}
