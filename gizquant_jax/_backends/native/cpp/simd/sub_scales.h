// Applying GGUF's sub-scales to a block's sums, straight from where the weight has them. Converting
// them to float32 first, as `factors.h` does, would take a quarter of a GEMV's time.
//
// It serves the weights for which `gemv_reads_subs` holds.

// The sub-scales, or the sub-mins, of four neighbouring groups.
class SubQuartet {
 public:
  SubQuartet() = default;

  GIZQUANT_INLINE SubQuartet(const Weight& weight, const ScaleArray& scale_array,
                             const Chunk& chunk, int first_input) {
    const int64_t input = chunk.block * kBlock + first_input, size = scale_array.group_size;
    const int64_t first_word = input / size * (weight.subs.groups / scale_array.groups);
    const auto [low, high] = scale_array.sub_fields[input % size >> scale_array.segment_bits];
    lows_ = values_of(weight, weight.subs, first_word + low.position / 32, chunk);
    highs_ = values_of(weight, weight.subs, first_word + high.position / 32, chunk);
    low_shift_ = low.position % 32;
    high_shift_ = high.position % 32;
    low_width_ = low.width;
    low_mask_ = splat(((1u << low.width) - 1) * kEveryByte);
    high_mask_ = splat(((1u << high.width) - 1) * kEveryByte);
    flip_ = splat(static_cast<uint32_t>(weight.sub_flip) * kEveryByte);
    zero_ = as<Bytes>(splat(static_cast<uint32_t>(weight.sub_zero) * kEveryByte));
    has_highs_ = high.width != 0;
    is_centred_ = weight.sub_flip || weight.sub_zero;
  }

  // The four int8 numbers of each row in a vector.
  GIZQUANT_INLINE Bytes read(int row) const {
    Words bytes = load<Words>(lows_ + 4 * row) >> low_shift_ & low_mask_;
    if (has_highs_)
      bytes |= (load<Words>(highs_ + 4 * row) >> high_shift_ & high_mask_) << low_width_;
    return is_centred_ ? as<Bytes>(bytes ^ flip_) - zero_ : as<Bytes>(bytes);
  }

 private:
  Words low_mask_, high_mask_, flip_;
  Bytes zero_;
  const char *lows_, *highs_;
  int low_shift_, high_shift_, low_width_;
  bool has_highs_, is_centred_;
};

// The scales, or the mins, of a block's groups of `kGroupSize` inputs.
template <int kGroupSize>
class SubFactors {
 public:
  static constexpr int kGroups = kBlock / kGroupSize;

  GIZQUANT_INLINE SubFactors(const Weight& weight, const ScaleArray& scale_array,
                             const Chunk& chunk) {
    const int64_t superblock = chunk.block * kBlock / scale_array.group_size;
    units_ = reinterpret_cast<const uint16_t*>(values_of(weight, scale_array, superblock, chunk));
    for (int quartet = 0; quartet < kGroups / 4; ++quartet) {
      quartets_[quartet] = SubQuartet(weight, scale_array, chunk, 4 * kGroupSize * quartet);
    }
  }

  // `total` plus each group's factor times its value, for a vector of rows.
  GIZQUANT_INLINE Floats add_weighted(const Floats (&values)[kGroups], int row,
                                      Floats total) const {
    Floats sum = {};
    GIZQUANT_UNROLL
    for (int quartet = 0; quartet < kGroups / 4; ++quartet) {
      const Words bytes = as<Words>(quartets_[quartet].read(row));
      GIZQUANT_UNROLL
      for (int byte = 0; byte < 4; ++byte) {
        const Floats sub = to_floats(as<Ints>(bytes << (24 - 8 * byte)) >> 24);
        sum = multiply_add(sub, values[4 * quartet + byte], sum);
      }
    }
    return multiply_add(sum, load_float16(units_ + row), total);
  }

 private:
  SubQuartet quartets_[kGroups / 4];
  const uint16_t* units_;
};
