// Kernels that arrive as cubins, as Triton's do.
#include <elf.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <iterator>
#include <string_view>

#include "driver.h"

// A module holds one kernel, so the two share a handle.
struct CUfunc_st {
  std::string name;
  std::string ptx;
  int registers = 0;
  int stack_bytes = 0;
  int allowed_shared_bytes = kDefaultSharedBytes;
};

namespace {

// Empty if the cubin has no such section.
std::string_view section_of(const char* cubin, std::string_view name) {
  if (strncmp(cubin, ELFMAG, SELFMAG)) return {};
  auto header = reinterpret_cast<const Elf64_Ehdr*>(cubin);
  auto sections = reinterpret_cast<const Elf64_Shdr*>(cubin + header->e_shoff);
  const char* names = cubin + sections[header->e_shstrndx].sh_offset;
  for (const Elf64_Shdr* section = sections; section < sections + header->e_shnum; section++) {
    if (name == names + section->sh_name) return {cubin + section->sh_offset, section->sh_size};
  }
  return {};
}

// A record of the `.nv.info` section.
struct InfoRecord {
  enum Format : uint8_t { kSized = 4 };
  enum Attribute : uint8_t { kFrameSize = 0x11, kRegisterCount = 0x2f };
  static constexpr size_t kHeaderBytes = 4;

  Format format;
  Attribute attribute;
  uint16_t payload_bytes;  // This and what follows exist only in a sized record.
  uint32_t symbol;
  uint32_t value;
};

void read_resources(std::string_view info, CUfunc_st& kernel) {
  while (!info.empty()) {
    auto record = reinterpret_cast<const InfoRecord*>(info.data());
    if (record->attribute == InfoRecord::kRegisterCount) kernel.registers = record->value;
    if (record->attribute == InfoRecord::kFrameSize) kernel.stack_bytes = record->value;
    size_t payload_bytes = record->format == InfoRecord::kSized ? record->payload_bytes : 0;
    info.remove_prefix(InfoRecord::kHeaderBytes + payload_bytes);
  }
}

cudaError_t launch_cubin(const CUfunc_st& kernel, const CUlaunchConfig& config, void** parameters) {
  dim3 grid(config.gridDimX, config.gridDimY, config.gridDimZ);
  dim3 block(config.blockDimX, config.blockDimY, config.blockDimZ);
  cudaError_t error = submit_kernel(kernel.name.c_str(), grid, block, config.sharedMemBytes,
                                    kernel.allowed_shared_bytes, config.hStream);
  if (error || !should_compute()) return error;
  if (kernel.ptx.empty()) {
    return raise_error(cudaErrorNotSupported,
                       kernel.name + " holds no PTX: compile it with line info");
  }
  return enqueue_ptx(kernel.ptx, config, parameters, kernel.registers);
}

}  // namespace

extern "C" {

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  auto cubin = static_cast<const char*>(image);
  auto kernel = new CUfunc_st;
  read_resources(section_of(cubin, ".nv.info"), *kernel);
  if (device().computes_values) {
    // `ptxas -lineinfo` leaves the PTX here, with NULs for line ends.
    kernel->ptx = section_of(cubin, ".nv_debug_ptx_txt");
    std::replace(kernel->ptx.begin(), kernel->ptx.end(), '\0', '\n');
  }
  *module = reinterpret_cast<CUmodule>(kernel);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*, void**) {
  return cuModuleLoadData(module, image);
}

CUresult cuModuleLoad(CUmodule* module, const char* path) {
  std::ifstream file(path);
  if (!file) return CUDA_ERROR_FILE_NOT_FOUND;
  std::string image(std::istreambuf_iterator<char>(file), {});
  return cuModuleLoadData(module, image.c_str());
}

CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule module, const char* name) {
  *kernel = reinterpret_cast<CUfunction>(module);
  (*kernel)->name = name;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction kernel) {
  *value = 0;
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = kMaxThreads;
  if (attribute == CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES) *value = kernel->stack_bytes;
  if (attribute == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = kernel->registers;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction kernel, CUfunction_attribute attribute, int value) {
  if (attribute >= CU_FUNC_ATTRIBUTE_MAX) return CUDA_ERROR_INVALID_VALUE;
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    if (value > device().shared_bytes) return CUDA_ERROR_INVALID_VALUE;
    kernel->allowed_shared_bytes = value;
  }
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction kernel, void** parameters,
                          void**) {
  cudaError_t error = launch_cubin(*kernel, *config, parameters);
  if (error) cudaGetLastError();  // The driver's errors are not the runtime's.
  return CUresult(error);
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
  CUlaunchConfig config{grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream};
  return cuLaunchKernelEx(&config, kernel, parameters, extra);
}
}
