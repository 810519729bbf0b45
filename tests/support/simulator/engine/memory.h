// The memory that a program may touch, behind checks of bounds and alignment.
#pragma once

#include <span>
#include <vector>

#include "fault.h"
#include "kernel.h"

class Memory {
 public:
  // A GPU reserves the first KiB of shared memory. ptx/decoder.py has the same number.
  static constexpr u32 kSharedBase = 1024;

  explicit Memory(const Launch& launch)
      : allocations_(launch.allocations, launch.allocation_count),
        shared_(kSharedBase + launch.shared_bytes) {}

  size_t shared_end() const { return shared_.size(); }

  // All bits set is NaN in every float type, so a read of what was never written shows.
  void start_program() { shared_.assign(shared_.size(), 0xff); }

  // `size` is a power of two.
  u8* shared(u32 address, int size) {
    bool inside = address >= kSharedBase && u64(address) + size <= shared_.size();
    require(inside, "shared access out of bounds", i64(address) - kSharedBase);
    require((address & (size - 1)) == 0, "misaligned shared access", address);
    return &shared_[address];
  }

  // Device memory is host memory.
  u8* global(u64 address, int size, int alignment) const {
    require((address & (alignment - 1)) == 0, "misaligned global access", address);
    for (auto [start, end] : allocations_) {
      if (address >= start && address + size <= end) return reinterpret_cast<u8*>(address);
    }
    fail("global access out of bounds", address);
  }

 private:
  std::span<const AddressRange> allocations_;
  std::vector<u8> shared_;
};

// Where a swizzled layout keeps what would otherwise be at `address`.
inline u32 swizzled(u32 address, u32 swizzle_bytes) {
  return swizzle_bytes ? address ^ (address >> 3 & (swizzle_bytes - 16)) : address;
}
