// Whatever makes a warp wait, or orders its accesses: barriers, mbarriers, fences and groups.
#include <algorithm>

#include "program.h"

void Mbarrier::complete_phase_if_ready() {
  require(missing_arrivals >= 0, "an mbarrier gets too many arrivals");
  if (missing_arrivals || missing_bytes) return;
  gathering.seen[actor] = ++phase;
  completed = gathering;
  missing_arrivals = arrivals_per_phase;
}

Mbarrier& Program::mbarrier_at(u32 address) {
  auto found = mbarriers.find(address);
  require(found != mbarriers.end(), "the mbarrier is not initialised", address);
  return found->second;
}

namespace {

constexpr int kMbarrierBytes = 8;

// Operands: the barrier's number, and how many threads meet at it, or 0 for all.
template <bool waits>
void arrive_at_barrier(Step& step) {
  Program& program = step.program;
  int number = step.scalar(0) % program.barriers.size();
  int warps = step.scalar(1) ? step.scalar(1) / kLanes : program.warps.size();
  Barrier& barrier = program.barriers[number];
  require(!barrier.arrived || barrier.expected == warps, "a barrier's counts disagree", number);
  barrier.expected = warps;
  barrier.clock.join(step.warp.clock);
  step.warp.start_epoch();
  if (waits) step.warp.awaited_barrier = number;
  if (++barrier.arrived < warps) return;

  for (Warp& warp : program.warps) {
    if (warp.awaited_barrier != number) continue;
    warp.clock.join(barrier.clock);
    warp.awaited_barrier = Warp::kNotWaiting;
  }
  barrier = Barrier();
}

// Operands: the address, and the arrivals of each phase.
void initialise_mbarrier(Step& step) {
  Program& program = step.program;
  for (int lane : Lanes(step.active)) {
    u32 address = step.address(0, lane);
    step.machine.memory.shared(address, kMbarrierBytes);
    step.record(Space::kShared, address, kMbarrierBytes, Use::kWrite);
    require(program.next_mbarrier_actor < kActorCount, "not simulated: this many mbarriers");
    int arrivals = step.operand(2)[lane];
    program.mbarriers[address] = Mbarrier{program.next_mbarrier_actor++, arrivals, arrivals};
  }
}

void invalidate_mbarrier(Step& step) {
  for (int lane : Lanes(step.active)) {
    u32 address = step.address(0, lane);
    require(step.program.mbarriers.erase(address), "the mbarrier is not initialised", address);
  }
}

// Operands: the address, how many arrivals this is, and the bytes to expect from TMA.
void arrive_at_mbarrier(Step& step) {
  for (int lane : Lanes(step.active)) {
    u32 address = step.address(0, lane);
    Mbarrier& mbarrier = step.program.mbarrier_at(address);
    step.record(Space::kShared, address, kMbarrierBytes, Use::kRead);
    mbarrier.missing_arrivals -= u32(step.operand(2)[lane]);
    mbarrier.missing_bytes += u32(step.operand(3)[lane]);
    mbarrier.gathering.join(step.warp.clock);
    mbarrier.complete_phase_if_ready();
  }
  step.warp.start_epoch();
}

// Operands: the address, and the parity of the phase that must be over. Kernels spin on this
// instruction, so it may as well block, which lets the scheduler see a deadlock.
void wait_for_mbarrier(Step& step) {
  u32 address = step.address(0, std::countr_zero(step.active));
  const Mbarrier& mbarrier = step.program.mbarrier_at(address);
  if (mbarrier.phase % 2 == step.scalar(2) % 2) {
    step.outcome = Step::kBlocked;
    return;
  }
  step.record(Space::kShared, address, kMbarrierBytes, Use::kRead);
  step.warp.clock.join(mbarrier.completed);
  step.write(0, broadcast(true));
}

void fence_async_proxy(Step& step) {
  step.warp.clock.fenced = step.warp.clock.seen;
  step.warp.start_epoch();
}

template <Queue queue>
void commit_group(Step& step) {
  step.warp.committed_groups[queue]++;
}

// Operand: how many of the latest groups may stay in flight.
template <Queue queue>
void wait_for_groups(Step& step) {
  Warp& warp = step.warp;
  u32& finished = warp.clock.seen[actor_of(queue, warp.index)];
  finished = std::max<i64>(finished, i64(warp.committed_groups[queue]) - step.scalar(0));
}

// A warp that wants more registers waits until others have given them up.
template <bool increases>
void set_register_limit(Step& step) {
  Warp& warp = step.warp;
  int growth = int(step.scalar(0)) - warp.register_limit;
  if (increases ? growth < 0 : growth > 0) step.machine.report(Hazard::kRegisterLimitDirection);
  int& spare = step.program.spare_registers[warp.index % step.program.spare_registers.size()];
  if (growth > spare) {
    step.outcome = Step::kBlocked;
    return;
  }
  spare -= growth;
  warp.register_limit += growth;
}

}  // namespace

Behaviours barrier_behaviours() {
  return {
      {"bar.sync", {arrive_at_barrier<true>, kWholeWarp}},
      {"bar.arrive", {arrive_at_barrier<false>, kWholeWarp}},
      {"mbarrier.init", {initialise_mbarrier}},
      {"mbarrier.inval", {invalidate_mbarrier}},
      {"mbarrier.arrive", {arrive_at_mbarrier}},
      {"mbarrier.try_wait", {wait_for_mbarrier}},
      {"fence.proxy.async", {fence_async_proxy}},
      {"cp.async.commit_group", {commit_group<kAsyncCopies>}},
      {"cp.async.wait_group", {wait_for_groups<kAsyncCopies>}},
      {"cp.async.bulk.commit_group", {commit_group<kTmaStores>}},
      {"cp.async.bulk.wait_group", {wait_for_groups<kTmaStores>}},
      {"wgmma.commit_group", {commit_group<kWgmmas>, kWholeWarp}},
      {"wgmma.wait_group", {wait_for_groups<kWgmmas>, kWholeWarp}},
      {"setmaxnreg.inc", {set_register_limit<true>, kWholeWarp}},
      {"setmaxnreg.dec", {set_register_limit<false>, kWholeWarp}},
  };
}
