// The tensor memory accelerator: copies of whole boxes between global and shared memory.
#include <algorithm>
#include <cstring>
#include <optional>

#include "program.h"

namespace {

constexpr int kChunkBytes = 16;

struct Chunk {
  u32 shared_address;
  u8* shared;
  u8* global;
  int bytes_inside;  // The others are past the tensor's edge.
};

// The global address of the tensor's row that is the box's `row`, unless there is none.
std::optional<u64> start_of_row(const TmaBox& box, u32 row) {
  const TensorMap& map = *box.map;
  u64 address = map.base;
  for (int axis = 1; axis < map.rank; axis++) {
    i64 index = i64(box.corner[axis]) + row % map.box[axis];
    if (index < 0 || u64(index) >= map.shape[axis]) return std::nullopt;
    address += index * map.stride_bytes[axis];
    row /= map.box[axis];
  }
  return address;
}

template <class Visit>
void for_each_chunk(Memory& memory, const TmaBox& box, Visit visit) {
  const TensorMap& map = *box.map;
  u32 rows = 1;
  for (int axis = 1; axis < map.rank; axis++) rows *= map.box[axis];
  u32 row_bytes = map.box[0] * map.element_bytes;
  u32 shared_pitch = std::max<u32>(row_bytes, map.swizzle_bytes);
  i64 tensor_row_bytes = map.shape[0] * map.element_bytes;

  for (u32 row = 0; row < rows; row++) {
    std::optional<u64> start = start_of_row(box, row);
    for (u32 column = 0; column < row_bytes; column += kChunkBytes) {
      i64 offset = i64(box.corner[0]) * map.element_bytes + column;
      Chunk chunk{swizzled(box.shared_address + row * shared_pitch + column, map.swizzle_bytes)};
      chunk.shared = memory.shared(chunk.shared_address, kChunkBytes);
      if (start && offset >= 0 && offset < tensor_row_bytes) {
        chunk.bytes_inside = std::min<i64>(tensor_row_bytes - offset, kChunkBytes);
        chunk.global = memory.global(*start + offset, chunk.bytes_inside, 1);
      }
      visit(chunk);
    }
  }
}

// Operands: the shared address, the tensor map, and `rank` coordinates.
TmaBox box_of(const Step& step, int lane, int rank) {
  u64 map_offset = step.operand(2)[lane];
  require(map_offset < 1 << 16, "not simulated: a tensor map in global memory");
  auto map = reinterpret_cast<const TensorMap*>(step.machine.launch.parameters + map_offset);
  require(map->is_supported, "not simulated: NaN padding, interleaving or element strides");
  require(map->rank == rank, "the tensor map has another rank", map->rank);

  TmaBox box{map, {}, u32(step.address(0, lane))};
  for (int axis = 0; axis < rank; axis++) box.corner[axis] = step.operand(3 + axis)[lane];
  require(box.shared_address % 128 == 0, "TMA needs a shared address aligned to 128 bytes",
          box.shared_address);
  require(i64(box.corner[0]) * map->element_bytes % kChunkBytes == 0,
          "TMA's first coordinate is not aligned to 16 bytes", box.corner[0]);
  return box;
}

// The last operands are the mbarrier's address. The scheduler decides when the data lands.
void start_tma_load(Step& step) {
  int mbarrier_operand = step.operand_count() - 2;
  for (int lane : Lanes(step.active)) {
    TmaBox box = box_of(step, lane, mbarrier_operand - 3);
    u32 mbarrier_address = step.address(mbarrier_operand, lane);
    const Mbarrier& mbarrier = step.program.mbarrier_at(mbarrier_address);
    Stamp landed{mbarrier.actor, mbarrier.phase + 1};
    for_each_chunk(step.machine.memory, box, [&](const Chunk& chunk) {
      step.record_async(landed, chunk.shared_address, kChunkBytes, Use::kWrite);
    });
    step.program.tma_loads.push_back({box, mbarrier_address, mbarrier.phase, step.warp.pc});
  }
}

void add_floats(u8* totals, const u8* terms, int bytes) {
  for (size_t index = 0; index < bytes / sizeof(float); index++) {
    reinterpret_cast<float*>(totals)[index] += reinterpret_cast<const float*>(terms)[index];
  }
}

// The data moves at once; the race detector catches whoever overwrites it before the wait.
template <bool adds>
void start_tma_store(Step& step) {
  Stamp sent = step.warp.open_group(kTmaStores);
  step.warp.last_tma_store_group = sent.epoch;
  for (int lane : Lanes(step.active)) {
    TmaBox box = box_of(step, lane, step.operand_count() - 3);
    for (i32 index : box.corner) require(index >= 0, "negative coordinate in a TMA store", index);
    require(!adds || box.map->is_float32, "not simulated: a TMA reduction in this type");
    for_each_chunk(step.machine.memory, box, [&](const Chunk& chunk) {
      step.record_async(sent, chunk.shared_address, kChunkBytes, Use::kRead);
      if (adds) {
        add_floats(chunk.global, chunk.shared, chunk.bytes_inside);
      } else {
        std::copy_n(chunk.shared, chunk.bytes_inside, chunk.global);
      }
    });
  }
}

}  // namespace

void Program::finish(const TmaLoad& load) {
  machine.pc = load.pc;
  Mbarrier& mbarrier = mbarrier_at(load.mbarrier_address);
  require(mbarrier.phase == load.phase, "a TMA load outlives its mbarrier's phase");
  for_each_chunk(machine.memory, load.box, [&](const Chunk& chunk) {
    memset(chunk.shared, 0, kChunkBytes);
    std::copy_n(chunk.global, chunk.bytes_inside, chunk.shared);
    mbarrier.missing_bytes -= kChunkBytes;
  });
  mbarrier.complete_phase_if_ready();
}

Behaviours tma_behaviours() {
  return {
      {"tma.load", {start_tma_load}},
      {"tma.store", {start_tma_store<false>}},
      {"tma.add", {start_tma_store<true>}},
  };
}
