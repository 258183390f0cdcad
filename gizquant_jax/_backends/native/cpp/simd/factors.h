// Converting a chunk's scales, offsets and multipliers from their stored types to float32.

template <DType kType>
GIZQUANT_INLINE Words load_bits(const char* values, int row) {
  if constexpr (kType == DType::kF32 || kType == DType::kU32) {
    return load<Words>(values + 4 * row);
  } else if constexpr (kType == DType::kBF16 || kType == DType::kF16 || kType == DType::kU16) {
    return load_widened(reinterpret_cast<const uint16_t*>(values) + row);
  } else {
    return load_widened(reinterpret_cast<const uint8_t*>(values) + row);
  }
}

template <DType kType>
GIZQUANT_INLINE Floats to_float32(Words bits) {
  if constexpr (kType == DType::kF32) return as<Floats>(bits);
  if constexpr (kType == DType::kBF16) return low_bfloat16(bits);
  if constexpr (kType == DType::kF16) return widen_float16(bits << 16);
  if constexpr (kType == DType::kE8M0) return widen_e8m0(bits);
  if constexpr (kType == DType::kS8) return to_floats(as<Ints>(bits << 24) >> 24);
  if constexpr (kType == DType::kU8) return to_floats(as<Ints>(bits));
}

template <DType kType>
GIZQUANT_INLINE void convert_rows(const char* values, int rows, float* out) {
  for (int row = 0; row < rows; row += kLanes) {
    if constexpr (kType == DType::kF16) {
      store(out + row, load_float16(reinterpret_cast<const uint16_t*>(values) + row));
    } else {
      store(out + row, to_float32<kType>(load_bits<kType>(values, row)));
    }
  }
}

// An E4M3 is 256 times the float16 with the same exponent and mantissa, and a CPU converts a
// float16 in one instruction. `rows` is at most `kChunkRows`.
GIZQUANT_INLINE void convert_e4m3(const char* values, int rows, float* out) {
  uint16_t halves[kChunkRows];
  for (int row = 0; row < rows; ++row) {
    const uint16_t shifted = static_cast<uint16_t>(static_cast<int8_t>(values[row]) * 0x80);
    // Sign extension has copied the sign into the exponent's top bit. The XOR clears that bit, but
    // sets it for NaN, whose seven ones carry into it.
    halves[row] = shifted ^ ((shifted + 0x80) & 0x4000);
  }
  for (int row = 0; row < rows; row += kLanes) store(out + row, load_float16(halves + row) * 256);
}

GIZQUANT_INLINE void convert_nibbles(const char* values, int shift, int rows, float* out) {
  for (int row = 0; row < rows; row += kLanes) {
    store(out + row, to_float32<DType::kU8>(load_bits<DType::kU8>(values, row) >> shift & 15));
  }
}

// Converts, for each row of the chunk, the value of the group that holds this input of the block.
inline void read_scale_array(const Weight& weight, const ScaleArray& scale_array,
                             const Chunk& chunk, int input, float* out) {
  int64_t group = (chunk.block * kBlock + input) / scale_array.group_size;
  const char* values = values_of(weight, scale_array, group, chunk);
  if (scale_array.packed) return convert_nibbles(values, group % 2 * 4, chunk.rows, out);
  switch (scale_array.dtype) {
    case DType::kBF16:
      return convert_rows<DType::kBF16>(values, chunk.rows, out);
    case DType::kF16:
      return convert_rows<DType::kF16>(values, chunk.rows, out);
    case DType::kE4M3:
      return convert_e4m3(values, chunk.rows, out);
    case DType::kE8M0:
      return convert_rows<DType::kE8M0>(values, chunk.rows, out);
    case DType::kS8:
      return convert_rows<DType::kS8>(values, chunk.rows, out);
    case DType::kU8:
      return convert_rows<DType::kU8>(values, chunk.rows, out);
    default:
      return convert_rows<DType::kF32>(values, chunk.rows, out);
  }
}

// Writes `sign * superblock's value * sub-scale` for each segment of the block.
template <DType kWordType>
void read_with_subs(const Weight& weight, const ScaleArray& scale_array, const Chunk& chunk,
                    float sign, float* out) {
  constexpr int kWordBits = kWordType == DType::kU16 ? 16 : 32;
  alignas(kCacheLine) float units[kChunkRows];
  read_scale_array(weight, scale_array, chunk, 0, units);
  const int64_t superblock = chunk.block * kBlock / scale_array.group_size;
  const int64_t first_input = chunk.block * kBlock % scale_array.group_size;
  const int64_t first_word = superblock * (weight.subs.groups / scale_array.groups);
  const int64_t part_size = scale_array.group_size / scale_array.parts;
  const Words flip = splat(static_cast<uint32_t>(weight.sub_flip));
  const Words zero = splat(static_cast<uint32_t>(weight.sub_zero));
  const bool centred = weight.sub_flip || weight.sub_zero;
  const int rows = chunk.rows;
  for (int row = 0; sign < 0 && row < rows; row += kLanes)
    store(units + row, -load<Floats>(units + row));
  for (int input = 0; input < kBlock;
       input += 1 << scale_array.segment_bits, out += kFactorStride) {
    const auto [low, high] = scale_array.sub_fields[(first_input + input) / part_size];
    const char* lows = values_of(weight, weight.subs, first_word + low.position / kWordBits, chunk);
    const char* highs =
        values_of(weight, weight.subs, first_word + high.position / kWordBits, chunk);
    const int sign_bit = (1 << low.width) / 2;
    const bool twos_complement = weight.sub_flip == sign_bit && weight.sub_zero == sign_bit;
    if (twos_complement && sign_bit && !high.width) {  // Two shifts extract it with its sign.
      const Words to_top = splat(static_cast<uint32_t>(32 - low.position % kWordBits - low.width));
      const Ints to_bottom = Ints{} + (32 - low.width);
      for (int row = 0; row < rows; row += kLanes) {
        Ints field = as<Ints>(load_bits<kWordType>(lows, row) << to_top) >> to_bottom;
        store(out + row, load<Floats>(units + row) * to_floats(field));
      }
      continue;
    }
    GIZQUANT_PRAGMA(GCC unroll 2)
    for (int row = 0; row < rows; row += kLanes) {
      Words field = load_bits<kWordType>(lows, row) >> low.position % kWordBits;
      field &= (1u << low.width) - 1;
      if (high.width) {
        Words rest = load_bits<kWordType>(highs, row) >> high.position % kWordBits;
        field |= (rest & ((1u << high.width) - 1)) << low.width;
      }
      if (centred) field = (field ^ flip) - zero;
      store(out + row, load<Floats>(units + row) * to_floats(as<Ints>(field)));
    }
  }
}

inline void read_segments(const Weight& weight, const ScaleArray& scale_array, const Chunk& chunk,
                          float sign_with_subs, float* out) {
  if (scale_array.sub_fields && weight.subs.dtype == DType::kU16) {
    return read_with_subs<DType::kU16>(weight, scale_array, chunk, sign_with_subs, out);
  }
  if (scale_array.sub_fields)
    return read_with_subs<DType::kU32>(weight, scale_array, chunk, sign_with_subs, out);
  for (int input = 0; input < kBlock;
       input += 1 << scale_array.segment_bits, out += kFactorStride) {
    read_scale_array(weight, scale_array, chunk, input, out);
  }
}

inline void read_factors(const Weight& weight, const Chunk& chunk, const Scratch& scratch) {
  float *scales = scratch.scales.values, *offsets = scratch.offsets.values;
  if (weight.scales.present()) {
    read_segments(weight, weight.scales, chunk, 1, scales);
  } else {
    for (int row = 0; row < chunk.rows; row += kLanes) store(scales + row, splat(1.0f));
  }
  if (scratch.multipliers.values) {
    read_segments(weight, weight.multipliers, chunk, 1, scratch.multipliers.values);
  }
  // GGUF's types with sub-scales subtract their mins.
  if (offsets) read_segments(weight, weight.offset_array(), chunk, -1, offsets);
  const bool zero_points = weight.zero_points.present();
  if (!zero_points && !(offsets && weight.centre)) return;
  const Floats centre = splat(static_cast<float>(weight.centre));
  for (int segment = 0; segment < scratch.offsets.segments(); ++segment) {
    for (int row = 0; row < chunk.rows; row += kLanes) {
      int place = segment * kFactorStride + row;
      const Floats held = load<Floats>(offsets + place), scale = load<Floats>(scales + place);
      store(offsets + place,
            zero_points ? (centre - held) * scale : multiply_add(centre, scale, held));
    }
  }
}
