// One warp's share of a matrix instruction, `c += a @ b`, rounded as tensor cores round.
#pragma once

struct Product {
  static constexpr int kRows = 16, kMaxDepth = 16, kMaxColumns = 256;

  int depth;    // 16, or 8 for TF32.
  int columns;  // A multiple of 8.
  double a[kRows][kMaxDepth];
  double b[kMaxDepth][kMaxColumns];
  double c[kRows][kMaxColumns];
};

void accumulate(Product& product, int architecture);
