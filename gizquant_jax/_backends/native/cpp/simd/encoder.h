// The encoder of q2 to q4. Each lane works on its own row and nothing is fused, so all instruction
// sets write the same bytes.

using Block = Floats[kBlock];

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

GIZQUANT_INLINE Floats inverse_or_zero(Floats values) {
  return values == 0 ? Floats{} : 1 / values;
}

template <int kBits>
class BlockEncoder {
 public:
  GIZQUANT_INLINE explicit BlockEncoder(const Encoding& encoding) : encoding_(encoding) {
    const float* book = encoding.magnitudes;
    for (int index = 0; index < kMagnitudes; ++index) magnitudes_[index] = splat(book[index]);
    for (int index = 1; index < kMagnitudes; ++index) {
      midpoints_[index - 1] = splat((book[index] + book[index - 1]) / 2);
    }
  }

  // Refits the scale once from each start, and then refits the best of those once more.
  GIZQUANT_INLINE Floats find_scale(const Block& values) const {
    Floats mean = {};
    for (const Floats& value : values) mean += magnitude(value);
    mean /= kBlock;
    Fit best = refit(values, mean * encoding_.starts[0]);
    for (int64_t start = 1; start < encoding_.start_count; ++start) {
      Fit fit = refit(values, mean * encoding_.starts[start]);
      best.scale = fit.explained > best.explained ? fit.scale : best.scale;
      best.explained = fit.explained > best.explained ? fit.explained : best.explained;
    }
    return refit(values, best.scale).scale;
  }

  // `codes` is the first word of these rows in this block.
  GIZQUANT_INLINE void write_codes(const Block& values, Floats scale, uint32_t* codes) const {
    const Floats inverse = inverse_or_zero(scale);
    Words words[4 * kBits] = {};
    for (int input = 0; input < kBlock; ++input) {
      Floats target = values[input] * inverse;
      Ints code = (target < 0) & kMagnitudes;
      GIZQUANT_UNROLL
      for (const Floats& midpoint : midpoints_)
        code -= magnitude(target) > midpoint;  // True is -1.
      const int run = input / 8, word = input / 2 % 4, half = input % 2;
      GIZQUANT_UNROLL
      for (int width = 4; width > 0; width /= 2) {
        if ((kBits & width) == 0) continue;
        const int start = kBits & ~(2 * width - 1);
        Words field = as<Words>(code) >> start & ((1u << width) - 1);
        words[4 * (start + run % width) + word] |= field << (run / width * width + 16 * half);
      }
    }
    for (int word = 0; word < 4 * kBits; ++word) store(codes + word * encoding_.rows, words[word]);
  }

 private:
  static constexpr int kMagnitudes = 1 << (kBits - 1);

  struct Fit {
    Floats scale;
    Floats explained;  // The norm of the scaled levels. A greater one leaves less error.
  };

  // The least-squares scale for the levels that are nearest at a trial scale.
  GIZQUANT_INLINE Fit refit(const Block& values, Floats trial) const {
    const Floats inverse = inverse_or_zero(trial);
    Floats overlap = {}, energy = {};
    for (const Floats& value : values) {
      Floats target = magnitude(value) * inverse, level = magnitudes_[0];
      GIZQUANT_UNROLL
      for (int index = 1; index < kMagnitudes; ++index) {
        level = target > midpoints_[index - 1] ? magnitudes_[index] : level;
      }
      overlap += level * magnitude(value);
      energy += level * level;
    }
    Floats norm = {};
    for (int lane = 0; lane < kLanes; ++lane) norm[lane] = std::sqrt(energy[lane]);
    return {overlap * inverse_or_zero(energy), overlap * inverse_or_zero(norm)};
  }

  const Encoding& encoding_;
  Floats magnitudes_[kMagnitudes], midpoints_[kMagnitudes - 1];
};

template <int kBits>
void encode_width(const Encoding& encoding, int64_t first_row, int64_t rows) {
  const BlockEncoder<kBits> encoder(encoding);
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
      const Words scale = to_bfloat16(encoder.find_scale(values));
      zeros[vector] += values[0] * 0 + low_bfloat16(scale) * 0;
      uint32_t* codes = encoding.codes + block * 4 * kBits * encoding.rows + row;
      encoder.write_codes(values, low_bfloat16(scale), codes);
      for (int lane = 0; lane < kLanes; ++lane) {
        encoding.scales[block * encoding.rows + row + lane] = static_cast<uint16_t>(scale[lane]);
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

inline void encode_rows(const Encoding& encoding, int64_t first_row, int64_t rows) {
  if (encoding.bits == 2) return encode_width<2>(encoding, first_row, rows);
  if (encoding.bits == 3) return encode_width<3>(encoding, first_row, rows);
  encode_width<4>(encoding, first_row, rows);
}
