// TMA descriptors, and the rules that the driver's manual gives for them.
#include <cstring>

#include "../tensor_map.h"
#include "driver.h"

namespace {

// 0 for the packed types of under a byte.
int bytes_of(CUtensorMapDataType type) {
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8:
      return 1;
    case CU_TENSOR_MAP_DATA_TYPE_UINT16:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16:
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16:
      return 2;
    case CU_TENSOR_MAP_DATA_TYPE_UINT64:
    case CU_TENSOR_MAP_DATA_TYPE_INT64:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT64:
      return 8;
    default:
      return type <= CU_TENSOR_MAP_DATA_TYPE_TFLOAT32_FTZ ? 4 : 0;
  }
}

// Null if there is none.
const char* broken_rule(const TensorMap& map) {
  int row_bytes = map.box[0] * map.element_bytes;
  if (map.base % 16) return "the tensor is not aligned to 16 bytes";
  if (row_bytes % 16) return "the box's rows are not a multiple of 16 bytes";
  if (map.swizzle_bytes && row_bytes > map.swizzle_bytes)
    return "the box is wider than its swizzle";
  for (int axis = 0; axis < map.rank; axis++) {
    if (map.shape[axis] < 1 || map.shape[axis] > 1ull << 32) return "a size is out of range";
    if (map.box[axis] < 1 || map.box[axis] > 256) return "a size of the box is out of range";
    if (axis > 0 && map.stride_bytes[axis] % 16) return "a stride is not a multiple of 16 bytes";
    if (map.stride_bytes[axis] >= 1ull << 40) return "a stride is out of range";
  }
  return nullptr;
}

CUresult refuse_map(const std::string& rule) {
  error_text() = "invalid tensor map: " + rule;
  return CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

extern "C" CUresult cuTensorMapEncodeTiled(CUtensorMap* encoded, CUtensorMapDataType type,
                                           cuuint32_t rank, void* base, const cuuint64_t* shape,
                                           const cuuint64_t* strides, const cuuint32_t* box,
                                           const cuuint32_t* element_strides,
                                           CUtensorMapInterleave interleave,
                                           CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                                           CUtensorMapFloatOOBfill nan_fill) {
  if (reinterpret_cast<uintptr_t>(encoded) % 64) return refuse_map("it is not aligned to 64 bytes");
  if (rank < 1 || rank > TensorMap::kMaxRank) return refuse_map("the rank is out of range");

  TensorMap map{reinterpret_cast<uintptr_t>(base)};
  map.rank = rank;
  map.element_bytes = bytes_of(type);
  map.swizzle_bytes = swizzle ? 16 << swizzle : 0;
  map.is_float32 = type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  map.is_supported = map.element_bytes && !interleave && !nan_fill;
  for (unsigned axis = 0; axis < rank; axis++) {
    map.shape[axis] = shape[axis];
    map.stride_bytes[axis] = axis == 0 ? map.element_bytes : strides[axis - 1];
    map.box[axis] = std::min<cuuint32_t>(box[axis], UINT16_MAX);
    map.is_supported &= element_strides[axis] == 1;
  }
  if (const char* rule = broken_rule(map)) return refuse_map(rule);
  *encoded = {};
  memcpy(encoded, &map, sizeof map);
  return CUDA_SUCCESS;
}
