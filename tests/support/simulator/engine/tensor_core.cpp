// Tensor cores multiply exactly. They then align a block of products and the accumulator to the
// largest exponent among them, and truncate before they add (Fasi et al., "Numerical behavior of
// NVIDIA tensor cores"; Khattak and Mikaitis, "Accurate models of NVIDIA tensor cores").
#include "tensor_core.h"

#include <cmath>

#include "lanes.h"

namespace {

// Eight columns at a time, in GCC's vector types: most of a simulation's time is spent here.
constexpr int kVectorWidth = 8;
using Doubles [[gnu::vector_size(8 * kVectorWidth), gnu::aligned(8)]] = double;
using Integers [[gnu::vector_size(8 * kVectorWidth)]] = i64;

constexpr i64 kExponentBits = 0x7ffll << 52;
constexpr i64 kBitsBelowFloat32 = (1ll << 29) - 1;

Doubles& vector_at(double& first) { return reinterpret_cast<Doubles&>(first); }

// The largest power of two that is at most `|value|`.
double magnitude(double value) {
  return std::isfinite(value) ? std::bit_cast<double>(std::bit_cast<i64>(value) & kExponentBits)
                              : 1;
}

struct Magnitudes {
  double a[Product::kRows][Product::kMaxDepth];
  double b[Product::kMaxDepth][Product::kMaxColumns];
};

// Adds the products from `first` to `last` into eight accumulators. Aligned terms are cut off at
// `1 / resolution` of the largest magnitude.
void add_block(Product& product, Magnitudes& magnitudes, int row, int column, int first, int last,
               double resolution) {
  Doubles& accumulator = vector_at(product.c[row][column]);
  auto term = [&](int k) { return product.a[row][k] * vector_at(product.b[k][column]); };

  Doubles largest = Doubles(Integers(accumulator) & kExponentBits);
  largest = largest > 0x1p300 || largest < 0x1p-300 ? 0x1p-300 : largest;  // Not finite, or zero.
  Doubles plain_sum = accumulator;
  for (int k = first; k < last; k++) {
    Doubles size = magnitudes.a[row][k] * vector_at(magnitudes.b[k][column]);
    largest = size > largest ? size : largest;
    plain_sum += term(k);
  }

  Doubles scale = resolution / largest;
  Integers units = __builtin_convertvector(accumulator * scale, Integers);
  for (int k = first; k < last; k++) units += __builtin_convertvector(term(k) * scale, Integers);
  Doubles sum = __builtin_convertvector(units, Doubles) * largest * (1 / resolution);
  Doubles truncated = Doubles(Integers(sum) & ~kBitsBelowFloat32);

  // Integers cannot carry infinities and NaN.
  accumulator = plain_sum - plain_sum == 0 ? truncated : plain_sum;
}

}  // namespace

void accumulate(Product& product, int architecture) {
  int depth = product.depth;
  int block = architecture >= 90 ? depth : depth / 2;
  double resolution = architecture >= 90 ? 0x1p25 : 0x1p24;

  Magnitudes magnitudes;
  for (int k = 0; k < depth; k++) {
    for (int row = 0; row < Product::kRows; row++) {
      magnitudes.a[row][k] = magnitude(product.a[row][k]);
    }
    for (int column = 0; column < product.columns; column++) {
      magnitudes.b[k][column] = magnitude(product.b[k][column]);
    }
  }
  for (int row = 0; row < Product::kRows; row++) {
    for (int column = 0; column < product.columns; column += kVectorWidth) {
      for (int first = 0; first < depth; first += block) {
        add_block(product, magnitudes, row, column, first, first + block, resolution);
      }
    }
  }
}
