// The fast Walsh-Hadamard transform of values that lie side by side in memory.

template <int kStride = 1>
GIZQUANT_INLINE Floats hadamard_across_lanes(Floats values) {
  Floats signs;
  GIZQUANT_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) signs[lane] = lane & kStride ? -1 : 1;
  values = multiply_add(values, signs, swap_lanes<kStride>(values));
  if constexpr (2 * kStride < kLanes) values = hadamard_across_lanes<2 * kStride>(values);
  return values;
}

// The later stages of the transform, for vectors that can stay in registers.
template <int kVectors>
GIZQUANT_INLINE void hadamard_across_vectors(Floats* vectors) {
  constexpr int kHalf = kVectors / 2;
  if constexpr (kHalf > 1) {
    hadamard_across_vectors<kHalf>(vectors);
    hadamard_across_vectors<kHalf>(vectors + kHalf);
  }
  GIZQUANT_UNROLL
  for (int vector = 0; vector < kHalf; ++vector) {
    const Floats low = vectors[vector], high = vectors[vector + kHalf];
    vectors[vector] = low + high;
    vectors[vector + kHalf] = low - high;
  }
}

// Multiplies each `size` of the values by Sylvester's matrix of ones and minus ones. `size` is a
// power of 2, from 16 up.
GIZQUANT_INLINE void hadamard(float* values, int64_t count, int size) {
  for (float* at = values; at < values + count; at += kLanes) {
    store(at, hadamard_across_lanes(load<Floats>(at)));
  }
  for (int stride = kLanes; stride < size; stride *= 2) {
    for (float* group = values; group < values + count; group += 2 * stride) {
      for (float* at = group; at < group + stride; at += kLanes) {
        const Floats low = load<Floats>(at), high = load<Floats>(at + stride);
        store(at, low + high);
        store(at + stride, low - high);
      }
    }
  }
}
