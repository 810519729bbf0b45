// mma and wgmma: where their matrices lie in registers and in shared memory.
#include "program.h"
#include "tensor_core.h"

namespace {

struct Tf32 {};

// How many values a 32-bit word holds. A product is eight words deep.
template <class Element>
constexpr int kPerWord = std::is_same_v<Element, Tf32> ? 1 : 2;

template <class Element>
double element_of(u32 word, int index) {
  if constexpr (std::is_same_v<Element, Tf32>) {
    return from_bits<float>(word & 0xffffe000);
  } else {
    return float(from_bits<Element>(word >> 16 * index));
  }
}

// From the first four operands.
template <class Element>
void read_a_from_registers(const Step& step, Product& product) {
  for (int index = 0; index < 4; index++) {
    for (int lane = 0; lane < kLanes; lane++) {
      int row = lane / 4 + 8 * (index % 2), word = lane % 4 + 4 * (index / 2);
      for (int part = 0; part < kPerWord<Element>; part++) {
        product.a[row][word * kPerWord<Element> + part] =
            element_of<Element>(step.operand(index)[lane], part);
      }
    }
  }
}

template <class Element>
void read_b_from_registers(const Step& step, int first_operand, Product& product) {
  for (int index = 0; index < 2; index++) {
    for (int lane = 0; lane < kLanes; lane++) {
      int word = lane % 4 + 4 * index;
      for (int part = 0; part < kPerWord<Element>; part++) {
        product.b[word * kPerWord<Element> + part][lane / 4] =
            element_of<Element>(step.operand(first_operand + index)[lane], part);
      }
    }
  }
}

// What a lane holds in the accumulator's register `index`.
double& accumulator_cell(Product& product, int index, int lane) {
  return product.c[lane / 4 + 8 * (index / 2 % 2)][index / 4 * 8 + lane % 4 * 2 + index % 2];
}

void read_accumulator(const Register& values, int index, Product& product) {
  for (int lane = 0; lane < kLanes; lane++) {
    accumulator_cell(product, index, lane) = from_bits<float>(values[lane]);
  }
}

template <class Element>
void multiply_into_results(Step& step, Product& product) {
  product.depth = 8 * kPerWord<Element>;
  product.columns = 2 * step.result_count();
  accumulate(product, step.machine.launch.architecture);
  step.machine.multiplies += Product::kRows * product.depth * product.columns;
  for (int index = 0; index < step.result_count(); index++) {
    for (int lane = 0; lane < kLanes; lane++) {
      step.result(index)[lane] = to_bits(float(accumulator_cell(product, index, lane)));
    }
  }
}

// Operands: four registers of a, two of b, and four of c.
template <class Element>
void mma(Step& step) {
  Product product;
  read_a_from_registers<Element>(step, product);
  read_b_from_registers<Element>(step, 4, product);
  for (int index = 0; index < 4; index++) read_accumulator(step.operand(6 + index), index, product);
  multiply_into_results<Element>(step, product);
}

// A wgmma's description of a matrix in shared memory. Its lines are the rows of a, or the columns
// of b. It is stored in chunks of 16 bytes, which run along the depth, or across the lines if it is
// transposed.
class Descriptor {
 public:
  explicit Descriptor(const Register& value) {
    require(value == broadcast(value[0]), "wgmma's descriptors differ within a warp");
    u64 bits = value[0];
    require((bits >> 49 & 7) == 0, "not simulated: a descriptor's base offset");
    start_ = (bits & 0x3fff) << 4;
    leading_ = (bits >> 16 & 0x3fff) << 4;
    stride_ = (bits >> 32 & 0x3fff) << 4;
    swizzle_ = bits >> 62 ? 256 >> (bits >> 62) : 0;
  }

  // The first or second chunk of `line`.
  u32 chunk_along(int line, int half) const {
    u32 in_group = swizzle_ ? line % 8 * swizzle_ + half * 16 : line % 8 * 16 + half * leading_;
    return swizzled(start_ + line / 8 * stride_ + in_group, swizzle_);
  }

  // The chunk that holds depth `k` of the eight lines from `line` on.
  u32 chunk_across(int line, int k) const {
    if (!swizzle_) return start_ + line / 8 * stride_ + k % 8 * 16 + k / 8 * leading_;
    u32 line_bytes = 2 * line;
    u32 across = line_bytes / swizzle_ * leading_ + line_bytes % swizzle_;
    return swizzled(start_ + across + k % 8 * swizzle_ + k / 8 * stride_, swizzle_);
  }

 private:
  u32 start_, leading_, stride_, swizzle_;
};

// Calls `store(line, k, value)` for `count` lines, which it numbers from `first` on as 0, 1, ...
template <class Element, class Store>
void read_from_shared(Step& step, Descriptor descriptor, bool transposed, int first, int count,
                      Store store) {
  constexpr int kPerChunk = 4 * kPerWord<Element>;
  auto read_chunk = [&](u32 address) {
    auto words = reinterpret_cast<const u32*>(step.machine.memory.shared(address, 16));
    step.record_async(step.warp.open_group(kWgmmas), address, 16, Use::kRead);
    std::array<double, kPerChunk> values;
    for (int i = 0; i < kPerChunk; i++) {
      values[i] = element_of<Element>(words[i / kPerWord<Element>], i % kPerWord<Element>);
    }
    return values;
  };
  if (transposed) {
    for (int line = 0; line < count; line += kPerChunk) {
      for (int k = 0; k < Product::kMaxDepth; k++) {
        auto values = read_chunk(descriptor.chunk_across(first + line, k));
        for (int i = 0; i < kPerChunk; i++) store(line + i, k, values[i]);
      }
    }
  } else {
    for (int line = 0; line < count; line++) {
      for (int half = 0; half < 2; half++) {
        auto values = read_chunk(descriptor.chunk_along(first + line, half));
        for (int i = 0; i < kPerChunk; i++) store(line, half * kPerChunk + i, values[i]);
      }
    }
  }
}

// Operands: a, as four registers or a descriptor; b's descriptor; whether to add to the results;
// whether a is transposed; whether b is. The results change at once, but count as in flight.
template <class Element>
void wgmma(Step& step) {
  int b_operand = step.operand_count() - 4;
  bool accumulates = step.scalar(b_operand + 1) & 1;
  bool a_is_transposed = step.scalar(b_operand + 2);
  bool b_is_transposed = step.scalar(b_operand + 3);

  Product product;
  if (b_operand == 4) {
    read_a_from_registers<Element>(step, product);
  } else {
    int first_row = step.warp.index % 4 * Product::kRows;
    read_from_shared<Element>(step, Descriptor(step.operand(0)), a_is_transposed, first_row,
                              Product::kRows,
                              [&](int row, int k, double value) { product.a[row][k] = value; });
  }
  read_from_shared<Element>(step, Descriptor(step.operand(b_operand)), b_is_transposed, 0,
                            2 * step.result_count(),
                            [&](int column, int k, double value) { product.b[k][column] = value; });
  const Register zeros{};
  for (int index = 0; index < step.result_count(); index++) {
    read_accumulator(accumulates ? step.result(index) : zeros, index, product);
  }
  multiply_into_results<Element>(step, product);
  for (int result : step.instruction.results) {
    step.warp.wgmma_group_of_register[result] = step.warp.open_group(kWgmmas).epoch;
  }
}

}  // namespace

Behaviours matrix_behaviours() {
  return {
      {"mma.f16", {mma<Half>, kWholeWarp}},          {"mma.bf16", {mma<BFloat16>, kWholeWarp}},
      {"mma.tf32", {mma<Tf32>, kWholeWarp}},         {"wgmma.f16", {wgmma<Half>, kWholeWarp}},
      {"wgmma.bf16", {wgmma<BFloat16>, kWholeWarp}}, {"wgmma.tf32", {wgmma<Tf32>, kWholeWarp}},
  };
}
