// Loads, stores, atomics and cp.async.
#include <cstring>

#include "program.h"

namespace {

constexpr int kWidestAccess = 32;

u64 value_at(const u8* bytes, int size) {
  if (size == 4) return *reinterpret_cast<const u32*>(bytes);
  if (size == 2) return *reinterpret_cast<const u16*>(bytes);
  return size == 1 ? *bytes : *reinterpret_cast<const u64*>(bytes);
}

Use kind_of_write(const void* before, const void* after, int size) {
  return memcmp(before, after, size) ? Use::kWrite : Use::kWriteOfSameValue;
}

// Of the first two operands. Shared addresses have 32 bits.
template <Space space>
u64 address_in(const Step& step, int lane) {
  return space == Space::kGlobal ? step.address(0, lane) : u32(step.address(0, lane));
}

template <Space space>
u8* bytes_at(Step& step, u64 address, int size) {
  Memory& memory = step.machine.memory;
  return space == Space::kGlobal ? memory.global(address, size, size)
                                 : memory.shared(address, size);
}

void fill_results(Step& step, int lane, const u8* bytes) {
  int size = step.instruction.type_bytes;
  bool is_signed = step.instruction.type[0] == 's';
  int unused_bits = 64 - 8 * size;
  for (int index = 0; index < step.result_count(); index++) {
    u64 value = value_at(bytes + index * size, size);
    step.result(index)[lane] = is_signed ? i64(value << unused_bits) >> unused_bits : value;
  }
}

void load_parameter(Step& step) {
  for (int lane : Lanes(step.active)) {
    fill_results(step, lane, step.machine.launch.parameters + step.address(0, lane));
  }
}

template <Space space>
void load(Step& step) {
  int size = step.instruction.type_bytes * step.result_count();
  for (int lane : Lanes(step.active)) {
    u64 address = address_in<space>(step, lane);
    fill_results(step, lane, bytes_at<space>(step, address, size));
    step.record(space, address, size, Use::kRead);
  }
}

// Operands: the address, then the values.
template <Space space>
void store(Step& step) {
  int count = step.operand_count() - 2;
  int value_size = step.instruction.type_bytes;
  int size = count * value_size;
  // Lanes may share an address, and what counts is the value that stays. So compare at the end.
  u8* targets[kLanes];
  u8 before[kLanes][kWidestAccess];
  for (int lane : Lanes(step.active)) {
    targets[lane] = bytes_at<space>(step, address_in<space>(step, lane), size);
    memcpy(before[lane], targets[lane], size);
  }
  for (int lane : Lanes(step.active)) {
    for (int index = 0; index < count; index++) {
      memcpy(targets[lane] + index * value_size, &step.operand(2 + index)[lane], value_size);
    }
  }
  for (int lane : Lanes(step.active)) {
    Use use = kind_of_write(before[lane], targets[lane], size);
    step.record(space, address_in<space>(step, lane), size, use);
  }
}

// Operands: the address, a value for each result, and for `cas` the replacement.
void atomic(Step& step) {
  int size = step.instruction.type_bytes;
  const Register& replacement = step.operand(step.operand_count() - 1);
  Register before{}, after;
  for (int lane : Lanes(step.active)) {
    u8* target = bytes_at<Space::kGlobal>(step, step.address(0, lane), size * step.result_count());
    for (int index = 0; index < step.result_count(); index++, target += size) {
      memcpy(&before[lane], target, size);
      step.instruction.formula(after, {&before, &step.operand(2 + index), &replacement});
      memcpy(target, &after[lane], size);
      step.result(index)[lane] = before[lane];
    }
  }
}

// Operands: the shared address, the global one, the bytes to write, and how many of them to read.
// The data moves at once; the race detector catches whoever uses it before the wait.
void copy_async(Step& step) {
  Memory& memory = step.machine.memory;
  u32 size = step.scalar(4);
  for (int lane : Lanes(step.active)) {
    u32 target_address = step.address(0, lane);
    u64 source_address = step.address(2, lane);
    u32 source_size = step.operand(5)[lane];
    require(source_size <= size, "cp.async reads more than it writes", source_size);
    u8 value[16] = {};
    if (source_size) {
      memcpy(value, memory.global(source_address, source_size, size), source_size);
      step.record(Space::kGlobal, source_address, source_size, Use::kRead);
    }
    u8* target = memory.shared(target_address, size);
    Use use = kind_of_write(target, value, size);
    step.record_async(step.warp.open_group(kAsyncCopies), target_address, size, use);
    memcpy(target, value, size);
  }
}

// The 8 by 8 matrices of ldmatrix and stmatrix. Eight lanes give the addresses of one's rows, and
// each lane's register holds two neighbours in a row, or in a column if it is transposed.
template <bool transposed>
struct SmallMatrix {
  static constexpr int kRows = 8, kRowBytes = 16;
  u16 cells[kRows][kRows];

  u16& cell(int lane, int half) {
    int line = lane / 4, place = lane % 4 * 2 + half;
    return transposed ? cells[place][line] : cells[line][place];
  }
};

template <bool transposed>
void load_matrices(Step& step) {
  using Matrix = SmallMatrix<transposed>;
  Matrix matrices[4];
  for (int lane = 0; lane < Matrix::kRows * step.result_count(); lane++) {
    u32 address = step.address(0, lane);
    u16* row = matrices[lane / Matrix::kRows].cells[lane % Matrix::kRows];
    memcpy(row, step.machine.memory.shared(address, Matrix::kRowBytes), Matrix::kRowBytes);
    step.record(Space::kShared, address, Matrix::kRowBytes, Use::kRead);
  }
  for (int index = 0; index < step.result_count(); index++) {
    Matrix& matrix = matrices[index];
    for (int lane = 0; lane < kLanes; lane++) {
      step.result(index)[lane] = matrix.cell(lane, 0) | u32(matrix.cell(lane, 1)) << 16;
    }
  }
}

template <bool transposed>
void store_matrices(Step& step) {
  using Matrix = SmallMatrix<transposed>;
  for (int index = 0; index < step.operand_count() - 2; index++) {
    Matrix matrix;
    for (int lane = 0; lane < kLanes; lane++) {
      matrix.cell(lane, 0) = step.operand(2 + index)[lane];
      matrix.cell(lane, 1) = step.operand(2 + index)[lane] >> 16;
    }
    for (int row = 0; row < Matrix::kRows; row++) {
      u32 address = step.address(0, Matrix::kRows * index + row);
      u8* target = step.machine.memory.shared(address, Matrix::kRowBytes);
      Use use = kind_of_write(target, matrix.cells[row], Matrix::kRowBytes);
      step.record(Space::kShared, address, Matrix::kRowBytes, use);
      memcpy(target, matrix.cells[row], Matrix::kRowBytes);
    }
  }
}

}  // namespace

Behaviours memory_behaviours() {
  return {
      {"ld.param", {load_parameter}},
      {"ld.global", {load<Space::kGlobal>}},
      {"ld.shared", {load<Space::kShared>}},
      {"st.global", {store<Space::kGlobal>}},
      {"st.shared", {store<Space::kShared>}},
      {"atom.global", {atomic}},
      {"cp.async", {copy_async}},
      {"ldmatrix", {load_matrices<false>, kWholeWarp}},
      {"ldmatrix.trans", {load_matrices<true>, kWholeWarp}},
      {"stmatrix", {store_matrices<false>, kWholeWarp}},
      {"stmatrix.trans", {store_matrices<true>, kWholeWarp}},
  };
}
