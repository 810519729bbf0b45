// A decoded kernel, and the description of one launch of it.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "alu.h"

struct Step;

// What an instruction does. Each source file offers a table of these, by the names that
// ptx/decoder.py uses.
struct Behaviour {
  void (*execute)(Step&);
  bool needs_whole_warp = false;
};
using Behaviours = std::map<std::string, Behaviour>;
constexpr bool kWholeWarp = true;

Behaviours arithmetic_behaviours();
Behaviours barrier_behaviours();
Behaviours collective_behaviours();
Behaviours control_behaviours();
Behaviours matrix_behaviours();
Behaviours memory_behaviours();
Behaviours tma_behaviours();

// Results, operands and guards are indices of registers. Constants and labels have registers too.
// An address is two operands: a base and an offset.
struct Instruction {
  static constexpr int kUnguarded = -1;

  Behaviour behaviour;
  int guard;
  bool guard_is_negated;
  std::vector<int> results;
  std::vector<int> operands;
  LaneFunction formula;  // Of arithmetic, atomics and reductions.
  std::string type;      // Such as "s32" or "bf16".
  int type_bytes;
  bool is_move;
};

// The first registers of every kernel. The last two are followed by their y and z.
enum SpecialRegister { kThreadIndex = 0, kLaneIndex = 1, kProgramIndex = 2, kGridSize = 5 };

struct Kernel {
  int register_count;
  std::vector<std::pair<int, u64>> constants;
  std::vector<Instruction> code;
  bool uses_wgmma = false;
};

struct AddressRange {
  u64 start;
  u64 end;
};

// Mirrored in engine.py.
struct Launch {
  int grid[3];
  int warps;
  int shared_bytes;
  int registers_per_thread;
  int architecture;
  u32 seed;
  u8* parameters;
  const AddressRange* allocations;  // The global memory that the kernel may touch.
  int allocation_count;
};
