// Finds accesses that no synchronisation orders, with vector clocks.
#pragma once

#include <compare>
#include <set>
#include <unordered_map>
#include <vector>

#include "lanes.h"

// Work that a warp starts, commits in groups, and waits for later.
enum Queue { kAsyncCopies, kWgmmas, kTmaStores, kQueueCount };

// An actor is whatever has its own timeline: a warp, each of its queues, or an mbarrier, which
// stands for the TMA loads that report to it. Their numbers run in that order.
constexpr int actor_of(Queue queue, int warp) { return (1 + queue) * kMaxWarps + warp; }
constexpr int kFirstMbarrierActor = actor_of(kQueueCount, 0);
constexpr int kActorCount = kFirstMbarrierActor + 64;

// A point on an actor's timeline.
struct Stamp {
  int actor;
  u32 epoch;
};

// For each actor, the last epoch known to be over, and the last that a proxy fence has followed.
struct Clock {
  std::array<u32, kActorCount> seen{};
  std::array<u32, kActorCount> fenced{};

  void join(const Clock& other);
};

enum class Hazard {
  kSharedRace,
  kGlobalRace,
  kUnfencedWrite,
  kUnfencedAsyncCopy,
  kUnfencedRead,
  kAccumulatorInFlight,
  kExitWithStoreInFlight,
  kRegisterLimitDirection,
  kDeadlock,
};
const char* name_of(Hazard hazard);

// A hazard, and the two instructions between which it arises.
struct Finding {
  Hazard hazard;
  int earlier_pc;
  int later_pc;

  auto operator<=>(const Finding&) const = default;
};

enum class Space { kShared, kGlobal };

// Writes of one value by several warps do not race: Triton stores replicated tensors that way.
enum class Use { kRead, kWrite, kWriteOfSameValue };

struct Access {
  Space space;
  u64 address;
  int size;
  Use use;
  Stamp stamp;
  int pc;
};

class RaceDetector {
 public:
  std::set<Finding> findings;

  // Forgets all accesses: races between programs are not looked for.
  void start_program(size_t shared_bytes);

  // `issuer` is the clock of the warp that makes or starts the access, which is aligned to its
  // size.
  void record(const Access& access, const Clock& issuer);

 private:
  static constexpr int kLineBytes = 16;

  // A past access that a later one could still race with.
  struct Trace {
    u32 epoch;
    int pc;
    u16 bytes;  // A bit for each byte of the line.
    u8 actor;
    bool is_write;
  };
  using Line = std::vector<Trace>;

  void record_in_line(Line& line, u16 bytes, const Access& access, const Clock& issuer);
  void judge(const Trace& earlier, const Access& access, const Clock& issuer);

  std::vector<Line> shared_lines_;
  std::unordered_map<u64, Line> global_lines_;
};
