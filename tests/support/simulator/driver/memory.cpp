// Device memory, which is host memory, and copies and fills of it.
#include <sys/mman.h>

#include <cstring>

#include "driver.h"

namespace {

auto& allocations = immortal<std::map<const char*, Allocation>>();
size_t device_bytes_in_use;

// Pages cost nothing until they are touched, so real sizes fit when no values are computed.
constexpr int kLazyPages = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
constexpr size_t kLargestPoisoned = 20 << 20;

cudaError_t allocate(void** address, size_t size, bool is_pinned) {
  std::lock_guard lock(state_mutex);
  if (cudaError_t error = forbid_as_unsafe("an allocation")) return error;
  if (!is_pinned && device_bytes_in_use + size > device().memory_bytes) {
    return raise_error(cudaErrorMemoryAllocation);
  }
  // The spare byte makes the end of an allocation, even of an empty one, a valid pointer.
  auto start =
      static_cast<char*>(mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, kLazyPages, -1, 0));
  if (start == MAP_FAILED) return raise_error(cudaErrorMemoryAllocation);
  allocations[start] = {start, size, is_pinned};
  if (!is_pinned) device_bytes_in_use += size;
  // All bits set is NaN in every float type, so a read of what was never written shows.
  if (!is_pinned && device().computes_values && size <= kLargestPoisoned) memset(start, 0xff, size);
  *address = start;
  return cudaSuccess;
}

bool is_on_device(const void* address) {
  const Allocation* allocation = allocation_at(address);
  return allocation && !allocation->is_pinned;
}

template <class Write>
cudaError_t submit_write(cudaStream_t stream, const char* name, Write write) {
  if (should_compute()) {
    enqueue(stream, [=] {
      write();
      return cudaSuccess;
    });
  }
  return submit(stream, name);
}

}  // namespace

const Allocation* allocation_at(const void* address) {
  std::lock_guard lock(state_mutex);
  auto byte = static_cast<const char*>(address);
  auto next = allocations.upper_bound(byte);
  if (next == allocations.begin()) return nullptr;
  const Allocation& allocation = std::prev(next)->second;
  return byte <= allocation.start + allocation.size ? &allocation : nullptr;
}

extern "C" {

cudaError_t cudaMalloc(void** address, size_t size) { return allocate(address, size, false); }

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
  return allocate(address, size, true);
}

cudaError_t cudaFree(void* address) {
  if (!address) return cudaSuccess;
  std::lock_guard lock(state_mutex);
  if (cudaError_t error = forbid_as_unsafe("cudaFree")) return error;
  auto freed = allocations.extract(static_cast<char*>(address));
  if (!freed) return raise_error(cudaErrorInvalidValue, "cudaFree of an unknown address");
  if (!freed.mapped().is_pinned) device_bytes_in_use -= freed.mapped().size;
  // The addresses stay reserved, so that a stale pointer never reaches a later allocation.
  mmap(address, freed.mapped().size + 1, PROT_NONE, kLazyPages | MAP_FIXED, -1, 0);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = device().memory_bytes;
  *free = *total - device_bytes_in_use;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {};
  attributes->devicePointer = attributes->hostPointer = const_cast<void*>(address);
  if (const Allocation* allocation = allocation_at(address)) {
    attributes->type = allocation->is_pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  }
  return cudaSuccess;
}

// Triton asks only for the device pointer, which is how it refuses CPU tensors.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr address) {
  *static_cast<CUdeviceptr*>(value) = address;
  return allocation_at(reinterpret_cast<void*>(address)) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  if (capture_of(stream) && !(allocation_at(to) && allocation_at(from))) {
    warn("pageable copy inside a capture");
  }
  if (!device().computes_values && !is_on_device(to)) memset(to, 0, size);
  return submit_write(stream, "memcpy", [=] { memmove(to, from, size); });
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  if (cudaError_t error = forbid_in_any_capture("cudaMemcpy")) return error;
  return cudaMemcpyAsync(to, from, size, kind, nullptr);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                              size_t width, size_t rows, cudaMemcpyKind, cudaStream_t stream) {
  return submit_write(stream, "memcpy2d", [=] {
    for (size_t row = 0; row < rows; row++) {
      memmove(static_cast<char*>(to) + row * to_pitch,
              static_cast<const char*>(from) + row * from_pitch, width);
    }
  });
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  return submit_write(stream, "memset", [=] { memset(to, value, size); });
}
}
