// The product with a dense 16-bit matrix. Its rows lie along memory, so here a lane is an input.

template <DType kType>
struct DenseKernel {
  static constexpr int kRows = 3, kMostTokens = 4;

  static GIZQUANT_INLINE Floats load_weights(const uint16_t* from) {
    if constexpr (kType == DType::kF16) return load_float16(from);
    return low_bfloat16(load_widened(from));
  }

  template <int kTokens>
  static GIZQUANT_INLINE void add_step(const uint16_t* const (&rows)[kRows], const float* x,
                                       int64_t x_stride, int64_t input,
                                       Floats (&sums)[kTokens][kRows]) {
    GIZQUANT_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Floats weights = load_weights(rows[row] + input);
      GIZQUANT_UNROLL
      for (int token = 0; token < kTokens; ++token) {
        const Floats inputs = load<Floats>(x + token * x_stride + input);
        sums[token][row] = multiply_add(weights, inputs, sums[token][row]);
      }
    }
  }

  // Writes `count` rows for `kTokens` tokens. Missing rows repeat the last.
  template <int kTokens>
  static void run(const DenseProduct& product, int64_t first_token, int64_t first_row, int count) {
    const int64_t columns = product.columns, whole = columns / kLanes * kLanes;
    const float* x = product.x + first_token * columns;
    const uint16_t* rows[kRows];
    for (int row = 0; row < kRows; ++row) {
      rows[row] = product.weight + (first_row + std::min(row, count - 1)) * columns;
    }
    Floats sums[kTokens][kRows] = {};
    for (int64_t input = 0; input < whole; input += kLanes) {
      if constexpr (kTokens == 1) {  // The next rows, in the order of their addresses.
        prefetch(reinterpret_cast<uintptr_t>(rows[0]) + 2 * kRows * (columns + input));
        if (kLanes > 8)
          prefetch(reinterpret_cast<uintptr_t>(rows[0]) + 2 * kRows * (columns + input) + 48);
      }
      add_step(rows, x, columns, input, sums);
    }
    if (whole < columns) {  // The last inputs are copied, with zeros after them.
      uint16_t weights[kRows][kLanes] = {};
      float inputs[kTokens][kLanes] = {};
      for (int row = 0; row < kRows; ++row) {
        std::memcpy(weights[row], rows[row] + whole, 2 * (columns - whole));
        rows[row] = weights[row];
      }
      for (int token = 0; token < kTokens; ++token) {
        std::memcpy(inputs[token], x + token * columns + whole, 4 * (columns - whole));
      }
      add_step(rows, inputs[0], kLanes, 0, sums);
    }
    GIZQUANT_UNROLL
    for (int place = 0; place < kTokens * kRows; ++place) {
      const int token = place / kRows, row = place % kRows;
      if (row >= count) continue;
      product.y[(first_token + token) * product.rows + first_row + row] =
          sum_of_lanes(sums[token][row]);
    }
  }

  static void multiply(const DenseProduct& product, int64_t first_row, int64_t rows) {
    for (int64_t token = 0; token < product.tokens;) {
      const bool are_many = product.tokens - token >= kMostTokens;
      for (int64_t row = 0; row < rows; row += kRows) {
        const int count = static_cast<int>(std::min<int64_t>(kRows, rows - row));
        (are_many ? run<kMostTokens> : run<1>)(product, token, first_row + row, count);
      }
      token += are_many ? kMostTokens : 1;
    }
  }
};

inline void multiply_dense(const DenseProduct& product, int64_t first_row, int64_t rows) {
  if (product.dtype == DType::kF16)
    return DenseKernel<DType::kF16>::multiply(product, first_row, rows);
  DenseKernel<DType::kBF16>::multiply(product, first_row, rows);
}
