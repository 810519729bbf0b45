// The state of a running program (CUDA's thread block), and one instruction's view of it.
#pragma once

#include <map>
#include <random>
#include <vector>

#include "../tensor_map.h"
#include "kernel.h"
#include "memory.h"
#include "races.h"

struct Warp {
  static constexpr int kNotWaiting = -1;

  int index;
  Register* registers;
  int register_limit;  // As `setmaxnreg` counts them.

  int pc = 0;                       // Of the lanes that are running.
  LaneMask running = kAllLanes;     // Fewer than `alive` after a divergent branch.
  LaneMask alive = kAllLanes;       // Those that have not returned.
  LaneMask parked = 0;              // Those that wait for the others at a warp-wide instruction.
  std::array<int, kLanes> lane_pc;  // Kept only while the lanes have diverged.
  int awaited_barrier = kNotWaiting;

  Clock clock;
  std::array<u32, kQueueCount> committed_groups{};
  u32 last_tma_store_group = 0;
  std::vector<u32> wgmma_group_of_register;  // The group that writes it, or 0.

  Stamp now() const { return {index, clock.seen[index]}; }
  Stamp open_group(Queue queue) const {
    return {actor_of(queue, index), committed_groups[queue] + 1};
  }
  u32 finished_groups(Queue queue) const { return clock.seen[actor_of(queue, index)]; }

  // Call this after handing the clock to others: they have not seen what comes next.
  void start_epoch() { clock.seen[index]++; }

  // Picks the lanes to run next, after their `lane_pc` have changed.
  void reconverge();
};

// One of the sixteen of `bar.sync`.
struct Barrier {
  int arrived = 0;
  int expected = 0;
  Clock clock;
};

// A phase ends when all arrivals and all expected bytes are in.
struct Mbarrier {
  int actor;
  int arrivals_per_phase;
  int missing_arrivals;
  i64 missing_bytes = 0;
  u32 phase = 0;
  Clock gathering;  // What those who arrived have seen.
  Clock completed;  // The same, at the end of the last phase.

  void complete_phase_if_ready();
};

// A box of a tensor, and its place in shared memory.
struct TmaBox {
  const TensorMap* map;
  std::array<i32, TensorMap::kMaxRank> corner;
  u32 shared_address;
};

struct TmaLoad {
  TmaBox box;
  u32 mbarrier_address;
  u32 phase;
  int pc;
};

// What lasts for a whole launch.
struct Machine {
  const Kernel& kernel;
  const Launch& launch;
  Memory memory;
  std::mt19937 random;
  RaceDetector races;
  int pc = 0;          // The instruction to blame for a fault.
  u64 multiplies = 0;  // By the tensor cores.

  void report(Hazard hazard) { races.findings.insert({hazard, pc, pc}); }
};

struct Program {
  Machine& machine;
  std::vector<Warp> warps;
  std::array<Barrier, 16> barriers;
  std::map<u32, Mbarrier> mbarriers;  // By shared address.
  int next_mbarrier_actor = kFirstMbarrierActor;
  std::vector<TmaLoad> tma_loads;        // In flight.
  std::array<int, 4> spare_registers{};  // Each quarter of an SM has its own register file.

  Mbarrier& mbarrier_at(u32 address);
  void finish(const TmaLoad& load);
};

// One instruction, as one warp executes it.
struct Step {
  enum Outcome { kContinue, kJumped, kBlocked };

  Machine& machine;
  Program& program;
  Warp& warp;
  const Instruction& instruction;
  LaneMask active;  // The running lanes whose guard holds. Never none.
  Outcome outcome = kContinue;

  int operand_count() const { return instruction.operands.size(); }
  int result_count() const { return instruction.results.size(); }
  const Register& operand(int index) const { return warp.registers[instruction.operands[index]]; }
  Register& result(int index) { return warp.registers[instruction.results[index]]; }

  // An operand that is the same in all lanes.
  u32 scalar(int index) const { return operand(index)[std::countr_zero(active)]; }

  // The address that operand `index` and the next one form.
  u64 address(int index, int lane) const { return operand(index)[lane] + operand(index + 1)[lane]; }

  void write(int index, const Register& value) {
    if (active == kAllLanes) {
      result(index) = value;
    } else {
      for (int lane : Lanes(active)) result(index)[lane] = value[lane];
    }
  }

  // Tells the race detector of an access by the warp itself.
  void record(Space space, u64 address, int size, Use use) {
    machine.races.record({space, address, size, use, warp.now(), warp.pc}, warp.clock);
  }

  // The same for an access to shared memory that the warp only starts, and that ends at `stamp`.
  void record_async(Stamp stamp, u32 address, int size, Use use) {
    machine.races.record({Space::kShared, address, size, use, stamp, warp.pc}, warp.clock);
  }
};

// Runs every program of the launch. Throws `Fault`.
void run_grid(Machine& machine);
