// Branches, and the divergence that they cause.
#include <algorithm>
#include <climits>

#include "program.h"

// The lanes that are furthest behind run first, so that they catch up with the others.
void Warp::reconverge() {
  if (!alive) return;
  require(alive & ~parked, "the lanes of a warp wait at different warp-wide instructions");
  pc = INT_MAX;
  for (int lane : Lanes(alive & ~parked)) pc = std::min(pc, lane_pc[lane]);
  running = 0;
  for (int lane : Lanes(alive)) running |= LaneMask(lane_pc[lane] == pc) << lane;
  parked &= ~running;
}

namespace {

// The active lanes go to their `targets`, and the other running lanes to the next instruction.
void diverge(Step& step, const Register& targets) {
  Warp& warp = step.warp;
  for (int lane : Lanes(warp.running)) warp.lane_pc[lane] = warp.pc + 1;
  for (int lane : Lanes(step.active)) warp.lane_pc[lane] = targets[lane];
  warp.reconverge();
  step.outcome = Step::kJumped;
}

void branch(Step& step) {
  if (step.active != step.warp.alive) return diverge(step, step.operand(0));
  step.warp.pc = step.scalar(0);
  step.outcome = Step::kJumped;
}

// Operands: an index, then the targets.
void branch_by_index(Step& step) {
  Register targets;
  for (int lane : Lanes(step.active)) {
    u32 index = step.operand(0)[lane];
    require(index < u32(step.operand_count() - 1), "branch index out of range", index);
    targets[lane] = step.operand(1 + index)[lane];
  }
  diverge(step, targets);
}

void leave(Step& step) {
  Warp& warp = step.warp;
  if (warp.last_tma_store_group > warp.finished_groups(kTmaStores)) {
    step.machine.report(Hazard::kExitWithStoreInFlight);
  }
  warp.alive &= ~step.active;
  diverge(step, Register{});
}

void do_nothing(Step&) {}

void refuse(Step&) { throw Fault{"not simulated, or a failed device assertion"}; }

}  // namespace

Behaviours control_behaviours() {
  return {
      {"bra", {branch}},     {"brx", {branch_by_index}},
      {"ret", {leave}},      {"bar.warp", {do_nothing, kWholeWarp}},
      {"nop", {do_nothing}}, {"unknown", {refuse}},
  };
}
