// Runs a launch: programs one after another, their warps and TMA loads in a seeded random order.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "program.h"

namespace {

using ProgramIndex = std::array<int, 3>;

constexpr u64 kMostSteps = 2'000'000'000;

// A move only passes an accumulator on, and ptxas drops it. Any other use needs a wait first.
void check_accumulators(Machine& machine, Warp& warp, const Instruction& instruction) {
  std::vector<u32>& group_of = warp.wgmma_group_of_register;
  if (instruction.is_move) {
    group_of[instruction.results[0]] = group_of[instruction.operands[0]];
    return;
  }
  for (int operand : instruction.operands) {
    if (group_of[operand] > warp.finished_groups(kWgmmas)) {
      machine.report(Hazard::kAccumulatorInFlight);
    }
  }
  for (int result : instruction.results) group_of[result] = 0;
}

LaneMask active_lanes(const Warp& warp, const Instruction& instruction) {
  if (instruction.guard == Instruction::kUnguarded) return warp.running;
  LaneMask holds = true_lanes(warp.registers[instruction.guard]);
  return warp.running & (instruction.guard_is_negated ? ~holds : holds);
}

void let_other_lanes_run(Warp& warp) {
  for (int lane : Lanes(warp.running)) warp.lane_pc[lane] = warp.pc;
  warp.reconverge();
}

// Executes one instruction. False if the warp has to wait.
bool advance(Program& program, Warp& warp) {
  if (!warp.alive || warp.awaited_barrier != Warp::kNotWaiting) return false;
  Machine& machine = program.machine;
  machine.pc = warp.pc;
  const Instruction& instruction = machine.kernel.code[warp.pc];
  bool needs_whole_warp = instruction.behaviour.needs_whole_warp;
  if (needs_whole_warp && warp.running != warp.alive) {
    warp.parked |= warp.running;
    let_other_lanes_run(warp);
    return true;
  }
  if (LaneMask active = active_lanes(warp, instruction)) {
    require(!needs_whole_warp || active == kAllLanes, "a warp-wide instruction lacks some lanes");
    if (machine.kernel.uses_wgmma) check_accumulators(machine, warp, instruction);
    Step step{machine, program, warp, instruction, active};
    instruction.behaviour.execute(step);
    if (step.outcome != Step::kContinue) return step.outcome == Step::kJumped;
  }
  warp.pc++;
  if (warp.running != warp.alive) let_other_lanes_run(warp);
  return true;
}

Warp new_warp(const Machine& machine, ProgramIndex program_index, int index, Register* registers) {
  const Kernel& kernel = machine.kernel;
  // All bits set is NaN in every float type, so a read of what was never written shows.
  memset(registers, 0xff, sizeof(Register) * kernel.register_count);
  std::iota(registers[kLaneIndex].begin(), registers[kLaneIndex].end(), 0);
  std::iota(registers[kThreadIndex].begin(), registers[kThreadIndex].end(), kLanes * index);
  for (int axis = 0; axis < 3; axis++) {
    registers[kProgramIndex + axis].fill(program_index[axis]);
    registers[kGridSize + axis].fill(machine.launch.grid[axis]);
  }
  for (auto [constant, value] : kernel.constants) registers[constant].fill(value);

  Warp warp{index, registers, machine.launch.registers_per_thread};
  if (kernel.uses_wgmma) warp.wgmma_group_of_register.resize(kernel.register_count);
  warp.start_epoch();
  return warp;
}

Program new_program(Machine& machine, ProgramIndex index) {
  // Kept between launches: fresh pages would cost more than a small launch does.
  static std::vector<Register> register_file;
  size_t per_warp = machine.kernel.register_count;
  register_file.resize(std::max(register_file.size(), machine.launch.warps * per_warp));

  machine.memory.start_program();
  machine.races.start_program(machine.memory.shared_end());
  Program program{machine};
  program.warps.reserve(machine.launch.warps);
  for (int warp = 0; warp < machine.launch.warps; warp++) {
    program.warps.push_back(new_warp(machine, index, warp, &register_file[warp * per_warp]));
  }
  return program;
}

// A warp, and the most instructions that it runs in one turn. Paces differ widely, so that some
// warps get far ahead of others.
struct Runner {
  Warp* warp;
  u32 pace;
};

// Gives each warp a turn, and returns how many instructions ran.
u64 run_round(Program& program, std::vector<Runner>& runners) {
  std::mt19937& random = program.machine.random;
  std::ranges::shuffle(runners, random);
  u64 steps = 0;
  for (auto [warp, pace] : runners) {
    for (u32 left = 1 + random() % pace; left && advance(program, *warp); left--) steps++;
  }
  return steps;
}

void finish_any_tma_load(Program& program) {
  std::vector<TmaLoad>& loads = program.tma_loads;
  std::swap(loads[program.machine.random() % loads.size()], loads.back());
  program.finish(loads.back());
  loads.pop_back();
}

[[noreturn]] void report_deadlock(Program& program) {
  for (const Warp& warp : program.warps) {
    if (!warp.alive) continue;
    bool is_past_barrier = warp.awaited_barrier != Warp::kNotWaiting;
    program.machine.pc = warp.pc - is_past_barrier;
    program.machine.report(Hazard::kDeadlock);
  }
  throw Fault{"no warp can go on"};
}

void run_program(Program& program) {
  std::mt19937& random = program.machine.random;
  std::vector<Runner> runners;
  for (Warp& warp : program.warps) runners.push_back({&warp, 8u << random() % 9});

  u64 total_steps = 0;
  while (true) {
    u64 steps = run_round(program, runners);
    if (std::ranges::none_of(program.warps, &Warp::alive)) break;
    total_steps += steps;
    require(total_steps < kMostSteps, "the program does not end");
    if (program.tma_loads.empty()) {
      if (!steps) report_deadlock(program);
    } else if (!steps || random() % 4 == 0) {
      finish_any_tma_load(program);
    }
  }
  require(program.tma_loads.empty(), "the program ends with a TMA load in flight");
}

}  // namespace

void run_grid(Machine& machine) {
  const int* grid = machine.launch.grid;
  std::vector<ProgramIndex> indices;
  for (int z = 0; z < grid[2]; z++) {
    for (int y = 0; y < grid[1]; y++) {
      for (int x = 0; x < grid[0]; x++) indices.push_back({x, y, z});
    }
  }
  std::ranges::shuffle(indices, machine.random);
  for (ProgramIndex index : indices) {
    Program program = new_program(machine, index);
    run_program(program);
  }
}
