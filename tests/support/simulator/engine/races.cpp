#include "races.h"

#include <algorithm>

namespace {

// wgmma and TMA see shared memory through the async proxy; threads and cp.async do not.
bool uses_async_proxy(int actor) { return actor >= actor_of(kWgmmas, 0); }

bool is_warp(int actor) { return actor < kMaxWarps; }

}  // namespace

const char* name_of(Hazard hazard) {
  switch (hazard) {
    case Hazard::kSharedRace:
      return "shared race";
    case Hazard::kGlobalRace:
      return "global race";
    case Hazard::kUnfencedWrite:
      return "write without proxy fence";
    case Hazard::kUnfencedAsyncCopy:
      return "cp.async without proxy fence";
    case Hazard::kUnfencedRead:
      return "read then TMA write without proxy fence";
    case Hazard::kAccumulatorInFlight:
      return "accumulator used in flight";
    case Hazard::kExitWithStoreInFlight:
      return "exit with TMA store in flight";
    case Hazard::kRegisterLimitDirection:
      return "setmaxnreg in the wrong direction";
    case Hazard::kDeadlock:
      return "deadlock";
  }
  __builtin_unreachable();
}

void Clock::join(const Clock& other) {
  for (int actor = 0; actor < kActorCount; actor++) {
    seen[actor] = std::max(seen[actor], other.seen[actor]);
    fenced[actor] = std::max(fenced[actor], other.fenced[actor]);
  }
}

void RaceDetector::start_program(size_t shared_bytes) {
  shared_lines_.resize(shared_bytes / kLineBytes + 1);
  for (Line& line : shared_lines_) line.clear();
  global_lines_.clear();
}

void RaceDetector::record(const Access& access, const Clock& issuer) {
  u16 bytes = ((1u << std::min(access.size, kLineBytes)) - 1) << access.address % kLineBytes;
  for (int offset = 0; offset < access.size; offset += kLineBytes) {
    u64 index = (access.address + offset) / kLineBytes;
    Line& line = access.space == Space::kGlobal ? global_lines_[index] : shared_lines_[index];
    record_in_line(line, bytes, access, issuer);
  }
}

void RaceDetector::record_in_line(Line& line, u16 bytes, const Access& access,
                                  const Clock& issuer) {
  bool is_write = access.use != Use::kRead;
  auto [actor, epoch] = access.stamp;
  bool merged = false;
  size_t kept = 0;
  for (Trace trace : line) {
    if ((trace.bytes & bytes) && (is_write || trace.is_write)) {
      judge(trace, access, issuer);
      bool ordered = trace.epoch <= issuer.seen[trace.actor];
      if (access.use == Use::kWrite || (is_write && ordered)) trace.bytes &= ~bytes;
    }
    // Whatever follows an actor's latest access also follows its earlier ones.
    if (trace.actor == actor && trace.is_write == is_write) {
      bool same_instruction = trace.epoch == epoch && trace.pc == access.pc;
      trace.bytes = same_instruction ? trace.bytes | bytes : trace.bytes & ~bytes;
      merged |= same_instruction;
    }
    if (trace.bytes) line[kept++] = trace;
  }
  line.resize(kept);
  if (!merged) line.push_back({epoch, access.pc, bytes, u8(actor), is_write});
}

// The two accesses overlap, and at least one is a write.
void RaceDetector::judge(const Trace& earlier, const Access& access, const Clock& issuer) {
  auto report = [&](Hazard hazard) { findings.insert({hazard, earlier.pc, access.pc}); };
  if (earlier.epoch > issuer.seen[earlier.actor]) {
    if (earlier.is_write && access.use == Use::kWriteOfSameValue) return;
    return report(access.space == Space::kGlobal ? Hazard::kGlobalRace : Hazard::kSharedRace);
  }
  bool crosses_proxies = uses_async_proxy(access.stamp.actor) && !uses_async_proxy(earlier.actor);
  if (!crosses_proxies || earlier.epoch <= issuer.fenced[earlier.actor]) return;
  if (!earlier.is_write) return report(Hazard::kUnfencedRead);
  report(is_warp(earlier.actor) ? Hazard::kUnfencedWrite : Hazard::kUnfencedAsyncCopy);
}
