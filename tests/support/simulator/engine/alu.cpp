// The formula of each lanewise operation. Approximate instructions are computed exactly.
#include "alu.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <limits>
#include <string_view>

namespace {

using Formulas = std::initializer_list<std::pair<const char*, LaneFunction>>;

LaneFunction pick(std::string_view name, Formulas formulas) {
  for (auto [known, function] : formulas) {
    if (name == known) return function;
  }
  return nullptr;
}

LaneFunction any_type_operation(std::string_view name) {
  Formulas formulas = {
      {"mov", lanewise([](u64 a) { return a; })},
      {"exch", lanewise([](u64, u64 b) { return b; })},
      {"selp", lanewise([](u64 a, u64 b, bool first) { return first ? a : b; })},
  };
  return pick(name, formulas);
}

template <class T>
LaneFunction comparison(std::string_view name) {
  Formulas formulas = {
      {"setp.eq", lanewise([](T a, T b) { return a == b; })},
      {"setp.ne", lanewise([](T a, T b) { return a < b || a > b; })},
      {"setp.lt", lanewise([](T a, T b) { return a < b; })},
      {"setp.le", lanewise([](T a, T b) { return a <= b; })},
      {"setp.gt", lanewise([](T a, T b) { return a > b; })},
      {"setp.ge", lanewise([](T a, T b) { return a >= b; })},
  };
  return pick(name, formulas);
}

// Integers.

template <class T>
constexpr u32 kWidth = 8 * sizeof(T);

template <class T>
using Integer64 = std::conditional_t<std::is_signed_v<T>, i64, u64>;

template <class T>
using Integer128 = std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>;

// The host would trap on a divisor of 0, and on the lowest value over -1.
template <class T>
T quotient(T a, T b) {
  if (b == 0) return -1;
  return std::is_signed_v<T> && b == T(-1) ? -a : a / b;
}

template <class T>
T modulo(T a, T b) {
  return b == 0 ? -1 : a - quotient(a, b) * b;
}

template <class T>
T shift_right(T a, u32 count) {
  if (count >= kWidth<T>) return a < 0 ? -1 : 0;
  return a >> count;
}

template <class T>
T extract_field(T a, u32 position, u32 length) {
  if (length == 0) return 0;
  if (position >= kWidth<T>) return a < 0 ? -1 : 0;
  length = std::min(length, kWidth<T> - position);
  return Integer64<T>(u64(a) << (64 - position - length)) >> (64 - length);
}

u64 insert_field(u64 field, u64 into, u32 position, u32 length) {
  if (position >= 64) return into;
  u64 mask = (length >= 64 ? ~0ull : (1ull << length) - 1) << position;
  return (into & ~mask) | (field << position & mask);
}

u64 joined(u32 low, u32 high) { return u64(high) << 32 | low; }

u32 permute_bytes(u64 bytes, u32 selectors) {
  u32 result = 0;
  for (int place = 0; place < 4; place++) {
    u32 selector = selectors >> 4 * place;
    u8 byte = bytes >> 8 * (selector & 7);
    bool spread_sign = selector & 8;
    if (spread_sign) byte = byte & 0x80 ? 0xff : 0;
    result |= u32(byte) << 8 * place;
  }
  return result;
}

// One formula serves all types: the result's low bits depend only on the sources' low bits, or the
// instruction has just one width.
LaneFunction any_integer_operation(std::string_view name) {
  Formulas formulas = {
      {"add", lanewise([](u64 a, u64 b) { return a + b; })},
      {"sub", lanewise([](u64 a, u64 b) { return a - b; })},
      {"neg", lanewise([](u64 a) { return -a; })},
      {"mul.lo", lanewise([](u64 a, u64 b) { return a * b; })},
      {"mad.lo", lanewise([](u64 a, u64 b, u64 c) { return a * b + c; })},
      {"and", lanewise([](u64 a, u64 b) { return a & b; })},
      {"or", lanewise([](u64 a, u64 b) { return a | b; })},
      {"xor", lanewise([](u64 a, u64 b) { return a ^ b; })},
      {"not", lanewise([](u64 a) { return ~a; })},
      {"shl", lanewise([](u64 a, u32 count) { return count >= 64 ? 0 : a << count; })},
      {"bfi", lanewise([](u64 a, u64 b, u8 at, u8 n) { return insert_field(a, b, at, n); })},
      {"shf.l.wrap", lanewise([](u32 a, u32 b, u32 n) { return joined(a, b) << n % 32 >> 32; })},
      {"shf.r.wrap", lanewise([](u32 a, u32 b, u32 n) { return joined(a, b) >> n % 32; })},
      {"prmt", lanewise([](u32 a, u32 b, u32 c) { return permute_bytes(joined(a, b), c); })},
  };
  return pick(name, formulas);
}

template <class T>
LaneFunction integer_operation(std::string_view name) {
  using Unsigned = std::make_unsigned_t<T>;
  Formulas formulas = {
      {"mul.hi", lanewise([](T a, T b) -> T { return Integer128<T>(a) * b >> kWidth<T>; })},
      {"mul.wide", lanewise([](T a, T b) { return Integer64<T>(a) * b; })},
      {"mad.wide", lanewise([](T a, T b, u64 c) { return Integer64<T>(a) * b + c; })},
      {"div", lanewise([](T a, T b) { return quotient(a, b); })},
      {"rem", lanewise([](T a, T b) { return modulo(a, b); })},
      {"abs", lanewise([](T a) -> T { return a < 0 ? -a : a; })},
      {"min", lanewise([](T a, T b) { return std::min(a, b); })},
      {"max", lanewise([](T a, T b) { return std::max(a, b); })},
      {"cas", lanewise([](T a, T expected, T fresh) { return a == expected ? fresh : a; })},
      {"shr", lanewise([](T a, u32 count) { return shift_right(a, count); })},
      {"bfe", lanewise([](T a, u8 at, u8 length) { return extract_field(a, at, length); })},
      {"popc", lanewise([](Unsigned a) { return std::popcount(a); })},
      {"clz", lanewise([](Unsigned a) { return std::countl_zero(a); })},
  };
  if (LaneFunction found = pick(name, formulas)) return found;
  if (LaneFunction found = comparison<T>(name)) return found;
  return any_integer_operation(name);
}

// Floating point.

float fma_rounded_down(float a, float b, float c) {
  long double exact = static_cast<long double>(a) * b + c;
  float nearest = exact;
  return nearest > exact ? std::nextafter(nearest, -INFINITY) : nearest;
}

float sum_rounded_to_zero(float a, float b) {
  long double exact = static_cast<long double>(a) + b;
  float nearest = exact;
  return std::fabs(nearest) > std::fabs(exact) ? std::nextafter(nearest, 0.0f) : nearest;
}

// The GPU multiplies by a reciprocal, which underflows for a huge divisor.
float approximate_quotient(float a, float b) {
  return std::fabs(b) > 0x1p126f ? a * std::copysign(0.0f, b) : a / b;
}

u32 rounded_to_tf32(u32 bits) {
  return std::isfinite(from_bits<float>(bits)) ? (bits + 0x1000) & 0xffffe000 : bits;
}

template <class T>
u32 pair_of(float high, float low) {
  return to_bits(T(high)) << 16 | to_bits(T(low));
}

LaneFunction float32_operation(std::string_view name) {
  Formulas formulas = {
      {"div.full", lanewise([](float a, float b) { return a / b; })},
      {"div.approx", lanewise([](float a, float b) { return approximate_quotient(a, b); })},
      {"lg2.approx", lanewise([](float a) { return std::log2(a); })},
      {"sin.approx", lanewise([](float a) { return std::sin(a); })},
      {"cos.approx", lanewise([](float a) { return std::cos(a); })},
      {"fma.rm", lanewise([](float a, float b, float c) { return fma_rounded_down(a, b, c); })},
      {"add.rz", lanewise([](float a, float b) { return sum_rounded_to_zero(a, b); })},
      {"round.rni", lanewise([](float a) { return std::nearbyint(a); })},
      {"round.rzi", lanewise([](float a) { return std::trunc(a); })},
      {"round.rmi", lanewise([](float a) { return std::floor(a); })},
      {"round.rpi", lanewise([](float a) { return std::ceil(a); })},
      {"round.sat", lanewise([](float a) { return a != a ? 0 : std::clamp(a, 0.0f, 1.0f); })},
      {"round.tf32", lanewise([](u32 a) { return rounded_to_tf32(a); })},
      {"pair.f16", lanewise([](float a, float b) { return pair_of<Half>(a, b); })},
      {"pair.bf16", lanewise([](float a, float b) { return pair_of<BFloat16>(a, b); })},
  };
  return pick(name, formulas);
}

// 16-bit values are computed in fp32, and then rounded.
template <class T>
LaneFunction float_operation(std::string_view name) {
  using Wide = std::conditional_t<sizeof(T) == 8, double, float>;
  Formulas formulas = {
      {"add", lanewise([](T a, T b) -> T { return Wide(a) + Wide(b); })},
      {"sub", lanewise([](T a, T b) -> T { return Wide(a) - Wide(b); })},
      {"mul", lanewise([](T a, T b) -> T { return Wide(a) * Wide(b); })},
      {"div", lanewise([](T a, T b) -> T { return Wide(a) / Wide(b); })},
      {"fma", lanewise([](T a, T b, T c) -> T { return std::fma(Wide(a), Wide(b), Wide(c)); })},
      {"neg", lanewise([](T a) -> T { return -Wide(a); })},
      {"abs", lanewise([](T a) -> T { return std::fabs(Wide(a)); })},
      {"min", lanewise([](T a, T b) -> T { return std::fmin(Wide(a), Wide(b)); })},
      {"max", lanewise([](T a, T b) -> T { return std::fmax(Wide(a), Wide(b)); })},
      {"min.NaN", lanewise([](T a, T b) { return a != a || a < b ? a : b; })},
      {"max.NaN", lanewise([](T a, T b) { return a != a || a > b ? a : b; })},
      {"copysign", lanewise([](T sign, T a) -> T { return std::copysign(Wide(a), Wide(sign)); })},
      {"rcp", lanewise([](T a) -> T { return 1 / Wide(a); })},
      {"sqrt", lanewise([](T a) -> T { return std::sqrt(Wide(a)); })},
      {"rsqrt", lanewise([](T a) -> T { return Wide(1 / std::sqrt(double(Wide(a)))); })},
      {"ex2", lanewise([](T a) -> T { return std::exp2(Wide(a)); })},
      {"tanh", lanewise([](T a) -> T { return std::tanh(Wide(a)); })},
      {"setp.equ", lanewise([](T a, T b) { return !(a < b || a > b); })},
      {"setp.neu", lanewise([](T a, T b) { return a != b; })},
      {"setp.ltu", lanewise([](T a, T b) { return !(a >= b); })},
      {"setp.leu", lanewise([](T a, T b) { return !(a > b); })},
      {"setp.gtu", lanewise([](T a, T b) { return !(a <= b); })},
      {"setp.geu", lanewise([](T a, T b) { return !(a < b); })},
      {"setp.nan", lanewise([](T a, T b) { return a != a || b != b; })},
      {"setp.num", lanewise([](T a, T b) { return a == a && b == b; })},
  };
  if (std::is_same_v<T, float>) {
    if (LaneFunction found = float32_operation(name)) return found;
  }
  if (name.ends_with(".approx")) name = name.substr(0, name.rfind('.'));
  if (LaneFunction found = pick(name, formulas)) return found;
  return comparison<T>(name);
}

// Conversions.

template <class Integer>
Integer saturated(double value) {
  using Limits = std::numeric_limits<Integer>;
  if (value != value) return 0;
  if (value >= double(Limits::max())) return Limits::max();
  if (value <= double(Limits::min())) return Limits::min();
  return Integer(value);
}

template <class To, class From>
To converted(From value) {
  if constexpr (std::is_integral_v<To> && !std::is_integral_v<From>) {
    return saturated<To>(value);
  } else if constexpr (std::is_same_v<To, BFloat16> || std::is_same_v<From, BFloat16>) {
    return To(float(value));
  } else {
    return To(value);
  }
}

template <class To, class From>
LaneFunction conversion(std::string_view name) {
  if (name == "cvt") return lanewise([](From a) { return converted<To>(a); });
  if constexpr (std::is_floating_point_v<From> && (std::is_integral_v<To> || sizeof(To) == 8)) {
    if (name == "cvt.rni") return lanewise([](From a) { return converted<To>(std::nearbyint(a)); });
  }
  return nullptr;
}

// Calls `find` with a value of the C++ type for PTX's `type`.
template <class Find>
LaneFunction with_type(std::string_view type, Find find) {
  if (type == "s8") return find(int8_t());
  if (type == "u8") return find(u8());
  if (type == "s16") return find(int16_t());
  if (type == "u16") return find(u16());
  if (type == "s32") return find(i32());
  if (type == "u32") return find(u32());
  if (type == "s64") return find(i64());
  if (type == "u64") return find(u64());
  if (type == "f16") return find(Half());
  if (type == "bf16") return find(BFloat16());
  if (type == "f32") return find(float());
  if (type == "f64") return find(double());
  return nullptr;
}

}  // namespace

LaneFunction find_lane_function(const std::string& name, const std::string& type,
                                const std::string& source_type) {
  if (LaneFunction found = any_type_operation(name)) return found;
  return with_type(type, [&]<class T>(T) -> LaneFunction {
    if (!source_type.empty()) {
      return with_type(source_type, [&]<class From>(From) { return conversion<T, From>(name); });
    }
    if constexpr (!std::is_integral_v<T>) {
      return float_operation<T>(name);
    } else if constexpr (sizeof(T) > 1) {
      return integer_operation<T>(name);
    }
    return nullptr;
  });
}
