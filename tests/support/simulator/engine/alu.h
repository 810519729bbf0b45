// Operations that treat each lane on its own, such as `add.f32` or `setp.lt.s32`.
#pragma once

#include <string>
#include <utility>

#include "scalars.h"

using Sources = std::array<const Register*, 4>;
using LaneFunction = void (*)(Register& __restrict result, const Sources& sources);

// Null if there is no such operation. Only conversions have a `source_type`.
LaneFunction find_lane_function(const std::string& name, const std::string& type,
                                const std::string& source_type);

template <class Formula, class... Parameters, size_t... index>
void apply_to_lanes(Register& __restrict result, const Sources sources,
                    std::index_sequence<index...>) {
  for (int lane = 0; lane < kLanes; lane++) {
    result[lane] = to_bits(Formula{}(from_bits<Parameters>((*sources[index])[lane])...));
  }
}

template <class Formula, class Result, class... Parameters>
LaneFunction lanewise(Result (Formula::*)(Parameters...) const) {
  return [](Register& __restrict result, const Sources& sources) {
    apply_to_lanes<Formula, Parameters...>(result, sources,
                                           std::index_sequence_for<Parameters...>());
  };
}

// Makes a `LaneFunction` of a lambda on scalars. Its signature says how to read the registers.
template <class Formula>
LaneFunction lanewise(Formula) {
  return lanewise(&Formula::operator());
}
