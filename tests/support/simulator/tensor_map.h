// What the driver writes into a CUtensorMap, and the engine's TMA reads from it.
#pragma once

#include <cstdint>

struct TensorMap {
  static constexpr int kMaxRank = 5;

  uint64_t base;
  uint64_t reserved;  // Triton's launcher clears a bit of this word.
  uint64_t shape[kMaxRank];
  uint64_t stride_bytes[kMaxRank];
  uint16_t box[kMaxRank];
  uint16_t rank;
  uint16_t element_bytes;
  uint16_t swizzle_bytes;  // 0 for none.
  bool is_float32;
  bool is_supported;  // No NaN padding, interleaving or element strides.
};
static_assert(sizeof(TensorMap) <= 128);
