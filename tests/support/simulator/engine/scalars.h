// PTX's scalar types, and how their values sit in a register.
#pragma once

#include <type_traits>

#include "lanes.h"

using Half = _Float16;

class BFloat16 {
 public:
  BFloat16() = default;
  BFloat16(float value) {
    u32 wide = std::bit_cast<u32>(value);
    u32 to_nearest_even = 0x7fff + (wide >> 16 & 1);
    bits_ = value != value ? 0x7fff : (wide + to_nearest_even) >> 16;
  }
  operator float() const { return std::bit_cast<float>(u32(bits_) << 16); }

 private:
  u16 bits_;
};

template <class T>
using BitsOf =
    std::conditional_t<sizeof(T) == 2, u16, std::conditional_t<sizeof(T) == 4, u32, u64>>;

template <class T>
T from_bits(u64 bits) {
  if constexpr (std::is_same_v<T, bool>) {
    return bits & 1;
  } else if constexpr (std::is_integral_v<T>) {
    return T(bits);
  } else {
    return std::bit_cast<T>(BitsOf<T>(bits));
  }
}

template <class T>
u64 to_bits(T value) {
  if constexpr (std::is_integral_v<T>) {
    return u64(value);
  } else if constexpr (std::is_same_v<T, float>) {
    constexpr u32 kCanonicalNan = 0x7fffffff;  // The only NaN that a GPU's arithmetic makes.
    return value != value ? kCanonicalNan : std::bit_cast<u32>(value);
  } else {
    return std::bit_cast<BitsOf<T>>(value);
  }
}
