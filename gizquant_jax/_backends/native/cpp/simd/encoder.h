// The encoder of q2 to q6. Each lane works on its own row and nothing is fused, so all instruction
// sets write the same bytes.

// Loads a vector of rows of one block, with zeros beyond its edges.
template <DType kType>
void load_block(const Encoding& encoding, int64_t first_row, int64_t block, Block& values) {
  using Element = std::conditional_t<kType == DType::kF32, uint32_t, uint16_t>;
  const int64_t lanes = std::min<int64_t>(kLanes, encoding.outputs - first_row);
  const int64_t inputs = std::min<int64_t>(kBlock, encoding.inputs - block * kBlock);
  const int64_t stride = encoding.input_stride;
  uint32_t bits[kBlock][kLanes] = {};
  for (int64_t lane = 0; lane < lanes; ++lane) {
    const char* row = encoding.w + sizeof(Element) * (first_row + lane) * encoding.output_stride;
    for (int64_t input = 0; input < inputs; ++input) {
      bits[input][lane] = load<Element>(row + sizeof(Element) * (block * kBlock + input) * stride);
    }
  }
  for (int input = 0; input < kBlock; ++input) {
    values[input] = to_float32<kType>(load<Words>(bits[input]));
  }
}

inline void rotate_block(const float* signs, Block& values) {
  const float norm = 1 / std::sqrt(static_cast<float>(kBlock));
  for (int input = 0; input < kBlock; ++input) values[input] *= signs[input] * norm;
  for (int stride = 1; stride < kBlock; stride *= 2) {
    for (int first = 0; first < kBlock; first += 2 * stride) {
      for (int input = first; input < first + stride; ++input) {
        Floats low = values[input], high = values[input + stride];
        values[input] = low + high;
        values[input + stride] = low - high;
      }
    }
  }
}

inline void encode_rows(const Encoding& encoding, int64_t first_row, int64_t rows) {
  const Codebook codebook(encoding);
  const int64_t blocks = ceil_div(encoding.inputs, kBlock);
  // These add up zero times the values, so they become NaN in each row that has one not finite.
  Floats zeros[kEncodedRows / kLanes] = {};
  for (int64_t block = 0; block < blocks; ++block) {
    for (int64_t vector = 0; vector < rows / kLanes; ++vector) {
      const int64_t row = first_row + vector * kLanes;
      Block values;
      if (encoding.dtype == DType::kBF16) {
        load_block<DType::kBF16>(encoding, row, block, values);
      } else if (encoding.dtype == DType::kF16) {
        load_block<DType::kF16>(encoding, row, block, values);
      } else {
        load_block<DType::kF32>(encoding, row, block, values);
      }
      rotate_block(encoding.signs, values);
      Floats scale = low_bfloat16(to_bfloat16(codebook.find_scale(values)));
      zeros[vector] += values[0] * 0 + scale * 0;
      const Floats inverse = inverse_or_zero(scale);
      for (Floats& value : values) value *= inverse;
      if (encoding.feedback_matrices)
        BlockFeedback(encoding, codebook, block).improve(values, scale);
      uint32_t* words = encoding.codes + block * 4 * encoding.bits * encoding.rows + row;
      codebook.write_codes(values, words);
      const Words scale_bits = to_bfloat16(scale);
      for (int lane = 0; lane < kLanes; ++lane) {
        encoding.scales[block * encoding.rows + row + lane] =
            static_cast<uint16_t>(scale_bits[lane]);
      }
    }
  }
  // As in the XLA encoder, one weight that is not finite makes all its row NaN.
  for (int64_t row = 0; row < rows; ++row) {
    if (zeros[row / kLanes][row % kLanes] == 0) continue;
    for (int64_t block = 0; block < blocks; ++block) {
      encoding.scales[block * encoding.rows + first_row + row] = 0x7FC0;
    }
  }
}
