// An error that ends a launch.
#pragma once

#include <cstdint>
#include <string>

struct Fault {
  std::string text;
};

[[noreturn, gnu::cold, gnu::noinline]] inline void fail(const char* problem, int64_t value) {
  throw Fault{std::string(problem) + " (" + std::to_string(value) + ")"};
}

inline void require(bool holds, const char* problem) {
  if (!holds) throw Fault{problem};
}

inline void require(bool holds, const char* problem, int64_t value) {
  if (!holds) fail(problem, value);
}
