// `out += left @ right` for row-major float32 matrices that lie in the first-level cache.

struct SmallGemm {
  const float* left;  // [rows, depth], with `left_stride` between its rows.
  int64_t left_stride;
  const float* right;  // [depth, columns]
  float* out;          // [rows, columns]
  int64_t depth, columns;
  bool starts_from_zero;

  // `columns` is a multiple of 16.
  void run(int rows) const {
    constexpr int kWide = 4, kNarrow = 16 / kLanes;
    int64_t column = 0;
    for (; column + kWide * kLanes <= columns; column += kWide * kLanes) strip<kWide>(rows, column);
    for (; column < columns; column += kNarrow * kLanes) strip<kNarrow>(rows, column);
  }

 private:
  template <int kVectors>
  GIZQUANT_INLINE void strip(int rows, int64_t column) const {
    int row = 0;
    for (; row + 3 <= rows; row += 3) tile<3, kVectors>(row, column);
    if (rows - row == 2) tile<2, kVectors>(row, column);
    if (rows - row == 1) tile<1, kVectors>(row, column);
  }

  template <int kRows, int kVectors>
  void tile(int first_row, int64_t column) const {
    const float *factors = left + first_row * left_stride, *step_row = right + column;
    Floats sums[kRows][kVectors] = {};
    GIZQUANT_PRAGMA(GCC unroll 2)
    for (int64_t step = 0; step < depth; ++step, step_row += columns) {
      Floats broadcast[kRows];
      GIZQUANT_UNROLL
      for (int row = 0; row < kRows; ++row)
        broadcast[row] = splat(factors[row * left_stride + step]);
      GIZQUANT_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        const Floats values = load<Floats>(step_row + vector * kLanes);
        GIZQUANT_UNROLL
        for (int row = 0; row < kRows; ++row) {
          sums[row][vector] = multiply_add(values, broadcast[row], sums[row][vector]);
        }
      }
    }
    GIZQUANT_UNROLL
    for (int place = 0; place < kRows * kVectors; ++place) {
      const int row = place / kVectors, vector = place % kVectors;
      float* total = out + (first_row + row) * columns + column + vector * kLanes;
      store(total, starts_from_zero ? sums[row][vector] : sums[row][vector] + load<Floats>(total));
    }
  }
};
