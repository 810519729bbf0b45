// Each thread's last error.
#include <cstdio>
#include <utility>

#include "driver.h"

namespace {

thread_local cudaError_t last_error;

}  // namespace

std::string& error_text() {
  thread_local std::string& text = immortal<std::string>();
  return text;
}

void warn(const std::string& text) { fprintf(stderr, "[simulator] %s\n", text.c_str()); }

cudaError_t raise_error(cudaError_t error) { return last_error = error; }

cudaError_t raise_error(cudaError_t error, const std::string& reason) {
  warn("error " + std::to_string(error) + ": " + reason);
  error_text() = reason;
  return raise_error(error);
}

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaPeekAtLastError() { return last_error; }

CUresult cuGetErrorString(CUresult, const char** text) {
  constexpr size_t kLongest = 900;  // Triton appends the text to a buffer of 1 KiB, unchecked.
  if (error_text().size() > kLongest) error_text().resize(kLongest);
  *text = error_text().c_str();
  return CUDA_SUCCESS;
}
}
