// The lanes of a warp, and the registers that hold one value for each.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i32 = int32_t;
using i64 = int64_t;

constexpr int kLanes = 32;
constexpr int kMaxWarps = 32;

// A narrow value sits in the low bits. The others may hold anything, so readers truncate.
using Register = std::array<u64, kLanes>;

using LaneMask = u32;
constexpr LaneMask kAllLanes = ~0u;

// For `for (int lane : Lanes(mask))`. It is its own iterator.
class Lanes {
 public:
  explicit Lanes(LaneMask mask) : left_(mask) {}
  Lanes begin() const { return *this; }
  Lanes end() const { return Lanes(0); }
  int operator*() const { return std::countr_zero(left_); }
  void operator++() { left_ &= left_ - 1; }
  bool operator==(const Lanes&) const = default;

 private:
  LaneMask left_;
};

inline LaneMask true_lanes(const Register& predicate) {
  LaneMask mask = 0;
  for (int lane = 0; lane < kLanes; lane++) mask |= LaneMask(predicate[lane] & 1) << lane;
  return mask;
}

inline Register broadcast(u64 value) {
  Register result;
  result.fill(value);
  return result;
}
