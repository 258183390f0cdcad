// Rotating a token to the weight's basis, and converting it to the type that a route takes.

// The result is infinite or NaN if any value is. `count` is a multiple of 16.
GIZQUANT_INLINE float largest_magnitude(const float* values, int64_t count) {
  Ints by_lane = {};  // As integers, magnitudes keep their order and NaN is the greatest.
  for (int64_t index = 0; index < count; index += kLanes) {
    const Ints magnitudes = load<Ints>(values + index) & 0x7FFFFFFF;
    by_lane = magnitudes > by_lane ? magnitudes : by_lane;
  }
  const int32_t largest = largest_lane(by_lane);
  return load<float>(&largest);
}

// A power of two for a token that is near either end of float32's range, with which no sum
// overflows or underflows before it is scaled. It is 1 for other tokens.
GIZQUANT_INLINE float factor_into_range(const float* inputs, int64_t count) {
  constexpr float kExtreme = 0x1p64f, kTowardsOne = 0x1p40f;
  const float largest = largest_magnitude(inputs, count);
  if (largest >= 1 / kExtreme && largest <= kExtreme) return 1;
  return largest < 1 ? kTowardsOne : 1 / kTowardsOne;
}

// Writes a block of inputs times `factor`, in the basis of the signed rotation.
GIZQUANT_INLINE void rotate_signed(const float* inputs, float factor, const float* signs,
                                   float* out) {
  constexpr int kVectors = kBlock / kLanes;
  const float norm = factor * (1 / std::sqrt(static_cast<float>(kBlock)));
  Floats block[kVectors];
  GIZQUANT_UNROLL
  for (int vector = 0; vector < kVectors; ++vector) {
    const Floats factors = load<Floats>(signs + vector * kLanes) * norm;
    block[vector] = hadamard_across_lanes(load<Floats>(inputs + vector * kLanes) * factors);
  }
  hadamard_across_vectors<kVectors>(block);
  GIZQUANT_UNROLL
  for (int vector = 0; vector < kVectors; ++vector) store(out + vector * kLanes, block[vector]);
}

GIZQUANT_INLINE float int8_scale(const float* values, int64_t count) {
  return std::max(largest_magnitude(values, count) / 127, FLT_MIN);
}

// Writes the INT8 numbers, and replaces the values by what those stand for.
GIZQUANT_INLINE void round_inputs(float* values, int count, float scale, int32_t* numbers) {
  const bool is_finite = std::isfinite(scale);  // Otherwise the scale itself makes the result NaN.
  for (int input = 0; input < count; input += kLanes) {
    const Floats whole = is_finite ? round_to_even(load<Floats>(values + input) / scale) : Floats{};
    store(numbers + input, to_ints(whole));
    store(values + input, whole * scale);
  }
}

template <class Vector, class Number>
GIZQUANT_INLINE void sum_segments(const Number* values, const ScaleArray& scale_array,
                                  Number* sums) {
  const int length = 1 << scale_array.segment_bits, in_vectors = length / kLanes * kLanes;
  for (int segment = 0; segment < scale_array.segments(); ++segment, values += length) {
    Vector by_lane = {};
    for (int input = 0; input < in_vectors; input += kLanes)
      by_lane += load<Vector>(values + input);
    sums[segment] = sum_of_lanes(by_lane);
    for (int input = in_vectors; input < length; ++input) sums[segment] += values[input];
  }
}

// Half of a quad has an input and the one `kDistance` further on, as in `quad_input` for 64 and in
// `regrouped_quad_input` for 8.
template <int kDistance>
GIZQUANT_INLINE void store_quads(const int32_t* numbers, uint32_t* words) {
  uint16_t halves[kBlock / 2];
  for (int first = 0; first < kBlock; first += 2 * kDistance) {
    for (int input = first; input < first + kDistance; ++input) {
      const int both = (numbers[input] & 0xFF) | (numbers[input + kDistance] & 0xFF) << 8;
      halves[input - first / 2] = static_cast<uint16_t>(both);
    }
  }
  std::memcpy(words, halves, sizeof halves);
}

// Writes a block as 31-bit fixed-point numbers for `Route::kGemvW4`, and returns their scale.
inline float store_fixed_point(const float* values, uint32_t* words, int32_t* sums) {
  const float scale = std::max(largest_magnitude(values, kBlock) / 32767, FLT_MIN);
  int16_t halves[2][kBlock] = {};
  if (std::isfinite(scale)) {  // Otherwise the scale itself makes the result NaN.
    for (int input = 0; input < kBlock; ++input) {
      const float steps = values[input] / scale, high = nearest_whole(steps);
      halves[0][input] = static_cast<int16_t>(high);
      halves[1][input] = static_cast<int16_t>(nearest_whole((steps - high) * kLowHalfSteps));
    }
  }
  std::memcpy(words, halves, sizeof halves);
  for (int half = 0; half < 2; ++half) {
    sums[half] = std::accumulate(halves[half], halves[half] + kBlock, 0);
  }
  return scale;
}

GIZQUANT_INLINE void store_bfloat16(const float* values, uint32_t* words) {
  uint16_t halves[kBlock];
  for (int input = 0; input < kBlock; ++input) halves[input] = bfloat16_bits(values[input]);
  std::memcpy(words, halves, sizeof halves);
}

// Fills in one token of `product.x`. `row` is scratch for as many floats as it has `inputs`.
inline void prepare_token(const Product& product, const Rotation& rotation, Rounding rounding,
                          int64_t token, const float* inputs, float* row) {
  const Weight& weight = product.weight;
  const Activations& x = product.x;
  const int64_t columns = weight.columns;
  const float factor = factor_into_range(inputs, columns);
  x.restoring_factors[token] = 1 / factor;
  if (rotation.kind == RotationKind::kSignedHadamard) {
    for (int64_t first = 0; first < columns; first += kBlock) {
      rotate_signed(inputs + first, factor, rotation.signs, row + first);
      for (int byte = 0; x.tokens > 1 && byte < 4 * kBlock; byte += kCacheLine) {
        prefetch(address_of(inputs + first) + 4 * columns + byte);  // The next token's.
      }
    }
  } else {
    for (int64_t input = 0; input < columns; ++input) row[input] = inputs[input] * factor;
  }
  if (rotation.kind == RotationKind::kRegularHadamard) rotate_regular(row, columns, rotation.size);
  const bool by_token = rounding == Rounding::kInt8ByToken;
  const bool rounds = by_token || rounding == Rounding::kInt8ByGroup;
  const float token_scale = by_token ? int8_scale(row, columns) : 0;
  // As `inputs_sharing_a_scale` in `_formats/activations.py`.
  const int sharing = weight.scales.segment_bits >= 4 ? 1 << weight.scales.segment_bits : kBlock;
  // With multipliers, the int8 weights are rounded products, which have no `int8_unit`.
  const float unit = weight.multipliers.present() ? 1 : weight.levels.int8_unit;
  for (int64_t block = 0; block < columns / kBlock; ++block) {
    float* values = row + block * kBlock;
    const int64_t place = block * x.tokens + token;
    int32_t numbers[kBlock];
    for (int first = 0; rounds && first < kBlock; first += sharing) {
      const float scale = by_token ? token_scale : int8_scale(values + first, sharing);
      round_inputs(values + first, sharing, scale, numbers + first);
      if (is_int8(product.route)) x.scales[(place * kBlock + first) / sharing] = scale * unit;
    }
    if (is_int8(product.route)) {
      const int segments = weight.scales.segments();
      if (segments > 1 && !is_gemv(product.route)) {
        store_quads<8>(numbers, x.words + place * kQuads);
      } else {
        store_quads<64>(numbers, x.words + place * kQuads);
      }
      sum_segments<Ints>(numbers, weight.scales, x.integer_sums + place * segments);
    } else if (product.route == Route::kGemvW4) {
      x.scales[place] =
          store_fixed_point(values, x.words + place * kBlock, x.integer_sums + 2 * place);
    } else if (product.route == Route::kGemmBFloat16) {
      store_bfloat16(values, x.words + place * kBlock / 2);
    } else {
      GIZQUANT_UNROLL  // `memcpy` would become a string instruction, which is slow to start.
          for (int input = 0; input < kBlock; input += kLanes) {
        store(x.values + place * kBlock + input, load<Floats>(values + input));
      }
    }
    if (x.sums) {
      const ScaleArray& offsets = weight.offset_array();
      sum_segments<Floats>(values, offsets, x.sums + place * offsets.segments());
    }
  }
}
