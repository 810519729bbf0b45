// Instructions by which the lanes of a warp exchange values.
#include "program.h"

namespace {

enum class Shuffle { kButterfly, kIndex, kUp, kDown };

// `bounds` packs the highest source lane and a mask that splits the warp into segments.
template <Shuffle mode>
int shuffle_source(int lane, int distance, int bounds) {
  int segment_mask = bounds >> 8 & 31;
  int segment = lane & segment_mask;
  int limit = segment | (bounds & 31 & ~segment_mask);
  if (mode == Shuffle::kUp) return lane - distance >= limit ? lane - distance : lane;
  int source = lane + distance;
  if (mode == Shuffle::kButterfly) source = lane ^ distance;
  if (mode == Shuffle::kIndex) source = segment | (distance & ~segment_mask);
  return source <= limit ? source : lane;
}

template <Shuffle mode>
void shuffle_lanes(Step& step) {
  Register moved;
  for (int lane = 0; lane < kLanes; lane++) {
    int source = shuffle_source<mode>(lane, step.operand(1)[lane] & 31, step.operand(2)[lane]);
    moved[lane] = step.operand(0)[source];
  }
  step.write(0, moved);
}

void reduce_lanes(Step& step) {
  Register total = step.operand(0);
  for (int distance = 1; distance < kLanes; distance *= 2) {
    Register own = total, partner;
    for (int lane = 0; lane < kLanes; lane++) partner[lane] = own[lane ^ distance];
    step.instruction.formula(total, {&own, &partner});
  }
  step.write(0, total);
}

void vote_ballot(Step& step) { step.write(0, broadcast(true_lanes(step.operand(0)))); }

void vote_any(Step& step) { step.write(0, broadcast(true_lanes(step.operand(0)) != 0)); }

void vote_all(Step& step) { step.write(0, broadcast(true_lanes(step.operand(0)) == kAllLanes)); }

// Results: the leader's index, and whether this lane is the leader.
void elect_first_lane(Step& step) {
  step.write(0, broadcast(0));
  step.write(1, Register{true});
}

}  // namespace

Behaviours collective_behaviours() {
  return {
      {"shfl.bfly", {shuffle_lanes<Shuffle::kButterfly>, kWholeWarp}},
      {"shfl.idx", {shuffle_lanes<Shuffle::kIndex>, kWholeWarp}},
      {"shfl.up", {shuffle_lanes<Shuffle::kUp>, kWholeWarp}},
      {"shfl.down", {shuffle_lanes<Shuffle::kDown>, kWholeWarp}},
      {"redux", {reduce_lanes, kWholeWarp}},
      {"vote.ballot", {vote_ballot, kWholeWarp}},
      {"vote.any", {vote_any, kWholeWarp}},
      {"vote.all", {vote_all, kWholeWarp}},
      {"elect", {elect_first_lane, kWholeWarp}},
  };
}
