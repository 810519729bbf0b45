// Instructions that only read and write a lane's own registers.
#include "program.h"

namespace {

Sources sources_of(const Step& step) {
  Sources sources{};
  for (int index = 0; index < step.operand_count(); index++) sources[index] = &step.operand(index);
  return sources;
}

Register computed(const Step& step) {
  Register result;
  step.instruction.formula(result, sources_of(step));
  return result;
}

// The same, with each operand passed through `prepare` first.
Register computed(const Step& step, Register (*prepare)(const Register&)) {
  std::array<Register, std::tuple_size_v<Sources>> prepared;
  Sources sources{};
  for (int index = 0; index < step.operand_count(); index++) {
    prepared[index] = prepare(step.operand(index));
    sources[index] = &prepared[index];
  }
  Register result;
  step.instruction.formula(result, sources);
  return result;
}

void compute(Step& step) { step.write(0, computed(step)); }

Register without_subnormals(const Register& floats) {
  constexpr u64 kSign = 0x80000000, kExponent = 0x7f800000;
  Register result;
  for (int lane = 0; lane < kLanes; lane++) {
    result[lane] = floats[lane] & kExponent ? floats[lane] : floats[lane] & kSign;
  }
  return result;
}

void compute_flushing_to_zero(Step& step) {
  step.write(0, without_subnormals(computed(step, without_subnormals)));
}

Register high_halves(const Register& pairs) {
  Register result;
  for (int lane = 0; lane < kLanes; lane++) result[lane] = pairs[lane] >> 16;
  return result;
}

// On two 16-bit values in each register. A comparison has a result for each.
void compute_pairs(Step& step) {
  Register low = computed(step);
  Register high = computed(step, high_halves);
  if (step.result_count() == 2) {
    step.write(1, high);
  } else {
    for (int lane = 0; lane < kLanes; lane++) low[lane] = u16(low[lane]) | high[lane] << 16;
  }
  step.write(0, low);
}

void pack(Step& step) {
  int bits = 8 * step.instruction.type_bytes / step.operand_count();
  u64 mask = (1ull << bits) - 1;
  Register whole{};
  for (int part = 0; part < step.operand_count(); part++) {
    const Register& value = step.operand(part);
    for (int lane = 0; lane < kLanes; lane++) whole[lane] |= (value[lane] & mask) << bits * part;
  }
  step.write(0, whole);
}

void unpack(Step& step) {
  int bits = 8 * step.instruction.type_bytes / step.result_count();
  Register rest = step.operand(0);
  for (int part = 0; part < step.result_count(); part++) {
    step.write(part, rest);
    for (u64& value : rest) value >>= bits;
  }
}

}  // namespace

Behaviours arithmetic_behaviours() {
  return {
      {"compute", {compute}},
      {"compute.ftz", {compute_flushing_to_zero}},
      {"compute.x2", {compute_pairs}},
      {"pack", {pack}},
      {"unpack", {unpack}},
  };
}
