// The engine's entry points, for engine.py.
#include "program.h"

namespace {

Behaviour behaviour_named(const std::string& name) {
  static const Behaviours all = [] {
    Behaviours merged;
    for (auto table : {arithmetic_behaviours, barrier_behaviours, collective_behaviours,
                       control_behaviours, matrix_behaviours, memory_behaviours, tma_behaviours}) {
      merged.merge(table());
    }
    return merged;
  }();
  return all.at(all.contains(name) ? name : "unknown");
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Mirrored in engine.py; ptx/decoder.py explains the fields.
struct EncodedInstruction {
  const char* behaviour;
  const char* formula;
  const char* type;
  const char* source_type;
  int type_bytes;
  int guard;
  bool guard_is_negated;
  const int* results;
  int result_count;
  const int* operands;
  int operand_count;
};

Kernel* new_kernel(int register_count) { return new Kernel{register_count}; }

void add_constant(Kernel* kernel, int index, u64 value) {
  kernel->constants.emplace_back(index, value);
}

void add_instruction(Kernel* kernel, const EncodedInstruction* encoded) {
  std::string behaviour = encoded->behaviour, formula_name = encoded->formula;
  LaneFunction formula = nullptr;
  if (!formula_name.empty()) {
    formula = find_lane_function(formula_name, encoded->type, encoded->source_type);
    if (!formula) behaviour = "unknown";
  }
  kernel->uses_wgmma |= behaviour.starts_with("wgmma");
  kernel->code.push_back({
      .behaviour = behaviour_named(behaviour),
      .guard = encoded->guard,
      .guard_is_negated = encoded->guard_is_negated,
      .results = {encoded->results, encoded->results + encoded->result_count},
      .operands = {encoded->operands, encoded->operands + encoded->operand_count},
      .formula = formula,
      .type = encoded->type,
      .type_bytes = encoded->type_bytes,
      .is_move = formula_name == "mov",
  });
}

// Calls `report` for each hazard, and for the fault that ended the launch, if any. Returns how many
// multiplications the tensor cores made.
u64 run_launch(const Kernel* kernel, const Launch* launch,
               void (*report)(const char* problem, int earlier_pc, int later_pc)) {
  Machine machine{*kernel, *launch, Memory(*launch), std::mt19937(launch->seed)};
  try {
    run_grid(machine);
  } catch (const Fault& fault) {
    report(fault.text.c_str(), machine.pc, machine.pc);
  }
  for (auto [hazard, earlier_pc, later_pc] : machine.races.findings) {
    report(name_of(hazard), earlier_pc, later_pc);
  }
  return machine.multiplies;
}
}
#pragma GCC visibility pop
