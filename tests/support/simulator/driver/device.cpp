// The one device, and what it says about itself.
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "driver.h"

namespace {

constexpr int kReservedSharedBytes = 1024;
constexpr int kRegistersPerMultiprocessor = 65536;
constexpr int kThreadsPerMultiprocessor = 2048;
constexpr int kMemoryBusBits = 5120;
constexpr int kMaxBlockDepth = 64;

int setting(const char* name, int otherwise) {
  const char* value = getenv(name);
  return value ? atoi(value) : otherwise;
}

Device configured_device() {
  int architecture = setting("SIMULATED_CUDA_ARCH", 90);
  Device found{architecture, bool(setting("SIMULATED_CUDA_VALUES", 1)), 84, 99 << 10,
               81000ul << 20};
  if (architecture == 80) {
    found.multiprocessors = 108;
    found.shared_bytes = 163 << 10;
  }
  if (architecture == 90) found.multiprocessors = 132;
  if (architecture == 90 || architecture == 100) found.shared_bytes = 227 << 10;
  return found;
}

int attribute_of_device(CUdevice_attribute attribute) {
  static const std::map<CUdevice_attribute, int> known = {
      {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, kMaxThreads},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X, kMaxThreads},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y, kMaxThreads},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z, kMaxBlockDepth},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, kMaxGrid[0]},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, kMaxGrid[1]},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, kMaxGrid[2]},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, kDefaultSharedBytes},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device().shared_bytes},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR,
       device().shared_bytes + kReservedSharedBytes},
      {CU_DEVICE_ATTRIBUTE_WARP_SIZE, 32},
      {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK, kRegistersPerMultiprocessor},
      {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 1'980'000},
      {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 2'619'000},
      {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, kMemoryBusBits},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device().multiprocessors},
      {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, kThreadsPerMultiprocessor},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device().architecture / 10},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device().architecture % 10},
  };
  auto found = known.find(attribute);
  return found == known.end() ? 0 : found->second;
}

// Most queries hand over one value, and succeed.
template <class Status, class Value>
Status answer(Value* place, std::type_identity_t<Value> value) {
  *place = value;
  return Status(0);
}

}  // namespace

const Device& device() {
  static const Device only = configured_device();
  return only;
}

extern "C" {

// Like the real driver, this reads CUDA_VISIBLE_DEVICES only once.
cudaError_t cudaGetDeviceCount(int* count) {
  static const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  static const bool is_hidden = visible && !*visible;
  *count = is_hidden ? 0 : 1;
  return is_hidden ? cudaErrorNoDevice : cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
  return index == 0 ? cudaSuccess : raise_error(cudaErrorInvalidDevice, "there is one device");
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  cudaDeviceProp& p = *properties = {};
  snprintf(p.name, sizeof p.name, "Simulated sm_%d", device().architecture);
  p.major = device().architecture / 10;
  p.minor = device().architecture % 10;
  p.multiProcessorCount = device().multiprocessors;
  p.totalGlobalMem = device().memory_bytes;
  // Benchmarks flush the L2 cache by writing to a buffer of its size, which takes time here.
  p.l2CacheSize = device().computes_values ? 1 << 20 : 50 << 20;
  p.memoryBusWidth = kMemoryBusBits;
  p.warpSize = 32;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = kMaxThreads;
  p.maxThreadsDim[2] = kMaxBlockDepth;
  p.maxThreadsPerMultiProcessor = kThreadsPerMultiprocessor;
  p.maxBlocksPerMultiProcessor = 32;
  std::copy_n(kMaxGrid, 3, p.maxGridSize);
  p.regsPerBlock = p.regsPerMultiprocessor = kRegistersPerMultiprocessor;
  p.sharedMemPerBlock = kDefaultSharedBytes;
  p.sharedMemPerBlockOptin = device().shared_bytes;
  p.sharedMemPerMultiprocessor = device().shared_bytes + kReservedSharedBytes;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return answer<cudaError_t>(value, attribute_of_device(CUdevice_attribute(attribute)));
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -5;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* index) { return answer<cudaError_t>(index, 0); }

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer<cudaError_t>(can, 0); }

cudaError_t cudaDriverGetVersion(int* version) {
  return answer<cudaError_t>(version, CUDA_VERSION);
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (status)
    *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  return answer<CUresult>(value, attribute_of_device(attribute));
}

CUresult cuDeviceGet(CUdevice* handle, int index) { return answer<CUresult>(handle, index); }

CUresult cuDeviceGetCount(int* count) { return CUresult(cudaGetDeviceCount(count)); }

CUresult cuDriverGetVersion(int* version) { return answer<CUresult>(version, CUDA_VERSION); }

CUresult cuCtxGetCurrent(CUcontext* context) {
  return answer<CUresult>(context, CUcontext(&device()));
}

CUresult cuCtxGetDevice(CUdevice* handle) { return answer<CUresult>(handle, 0); }

CUresult cuCtxGetLimit(size_t* value, CUlimit) { return answer<CUresult>(value, 1024); }

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = 1;
  return CUDA_SUCCESS;
}
}
