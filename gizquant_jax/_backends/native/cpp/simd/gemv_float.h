// The GEMV in float32.
//
// A GEMV takes a panel in two *passes*. Pass 0 has the runs 0, 1, 4 and 5, which for 4-bit codes
// are all of two slabs, and pass 1 has the rest. So each cache line is read once, and in full.

// A pass sums four stretches of 16 inputs separately, since each may have its own scale. This is
// the first input of one. `upper` chooses runs from 4 up, and `half` the block's second half.
constexpr int first_input(int pass, int upper, int half) {
  return 16 * pass + 32 * upper + 64 * half;
}

// The address of the factor of each 16 inputs, computed once for a chunk's loops.
struct FactorPlaces {
  const float* of_16_inputs[kBlock / 16] = {};

  GIZQUANT_INLINE explicit FactorPlaces(const Factor& factor) {
    if (!factor.values) return;
    for (int index = 0; index < kBlock / 16; ++index)
      of_16_inputs[index] = factor.of_input(16 * index);
  }

  GIZQUANT_INLINE Floats load_for(const Panel& panel, int input, int vector) const {
    return load<Floats>(of_16_inputs[input / 16] + panel.first_row + row_of(panel, vector));
  }
};

// A block of the token, with each number already broadcast to all lanes of a vector.
using BroadcastInputs = Floats[kBlock + kBlock / 16];

inline void broadcast_floats(const Levels&, const Activations& x, BroadcastInputs& inputs) {
  for (int input = 0; input < kBlock; ++input) inputs[input] = splat(x.values[input]);
}

// `MantissaIntegers` gives an affine function of the levels. These inputs cancel its slopes. They
// are followed by an initial sum for each 16 inputs, which cancels its constants.
template <class D>
void broadcast_for_mantissas(const Levels& levels, const Activations& x, BroadcastInputs& inputs) {
  constexpr float kStep = 1.0f / (1 << D::kShift);
  // A word read as a float is its upper bfloat16, plus this much of `lower + kLowerBits`.
  constexpr float kLowerShare = 1.0f / (1 << 16), kLowerBits = (D::kHighByte << 8) - 128;
  const double level_of_zero = levels.lowest - 128 * kStep;
  for (int first = 0; first < kBlock; first += 16) {
    double lowers = 0, uppers = 0;
    for (int input = first; input < first + 16; input += 2) {
      const float lower = x.values[input], upper = x.values[input + 1];
      inputs[input] = splat((lower - upper * kLowerShare) * kStep);
      inputs[input + 1] = splat(upper * kStep);
      lowers += lower;
      uppers += upper;
    }
    const double start =
        (lowers + uppers) * level_of_zero - uppers * (kStep * kLowerShare * kLowerBits);
    inputs[kBlock + first / 16] = splat(static_cast<float>(start));
  }
}

// Whether a level has a multiplier, and how their product then becomes an INT8 number.
enum class Multipliers { kNone, kRounded, kRoundedAndClamped };

// One loop over the rows of a chunk. `GemvPrefetcher` says why there may be two.
template <class D, Multipliers kMultipliers, int kSweep>
void sweep_floats(Panel panel, GemvPrefetcher ahead, const Floats* inputs) {
  constexpr int kVectors = D::kVectors;
  const D decoder(*panel.levels);
  const FactorPlaces scales(panel.scales), multipliers(panel.multipliers);
  for (; panel.rows_left > 0; advance(panel, kVectors * kLanes)) {
    GIZQUANT_UNROLL
    for (int pass = kSweep; pass < kSweep + GemvPrefetcher::kPassesInSweep; ++pass) {
      ahead.for_pass(panel, kVectors * kLanes, D::kBits, pass);
      Floats partial[kVectors][2][2] = {};
      GIZQUANT_UNROLL
      for (int part = 0; part < (kIsMantissa<D> ? 4 * kVectors : 0); ++part) {
        const int upper = part / 2 % 2, half = part % 2;
        partial[part / 4][upper][half] = inputs[kBlock + first_input(pass, upper, half) / 16];
      }
      GIZQUANT_KEEP_LOOP
      for (int word = 0; word < 4; ++word) {
        ahead.for_word(panel, D::kBits, word);
        GIZQUANT_UNROLL
        for (int step = 0; step < 2 * kVectors; ++step) {
          const int vector = step % kVectors;
          GIZQUANT_UNROLL
          for (int upper = 0; upper < 2; ++upper) {
            const int run = 2 * pass + step / kVectors + 4 * upper;
            Quad quad = decoder.decode(Slabs<D>(panel, vector, word), run);
            GIZQUANT_UNROLL
            for (int byte = 0; byte < 4; ++byte) {
              Floats level = quad.levels[byte], &sum = partial[vector][upper][byte % 2];
              if constexpr (kMultipliers != Multipliers::kNone) {
                level *= multipliers.load_for(panel, first_input(pass, upper, byte % 2), vector);
                level = kMultipliers == Multipliers::kRounded ? round_to_even(level)
                                                              : round_to_int8(level);
              }
              sum = multiply_add(level, inputs[quad_input(4 * run + word, byte)], sum);
            }
          }
        }
      }
      GIZQUANT_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        Floats total = load<Floats>(panel.sums + vector * kLanes);
        GIZQUANT_UNROLL
        for (int part = 0; part < 4; ++part) {
          Floats scale = scales.load_for(panel, first_input(pass, part / 2, part % 2), vector);
          total = multiply_add(partial[vector][part / 2][part % 2], scale, total);
        }
        store(panel.sums + vector * kLanes, total);
      }
    }
  }
}

template <class D, Multipliers kMultipliers>
void gemv_float32(const Panel& panel, GemvPrefetcher ahead, const Floats* inputs) {
  sweep_floats<D, kMultipliers, 0>(panel, ahead, inputs);
  if constexpr (GemvPrefetcher::kSweeps == 2)
    sweep_floats<D, kMultipliers, 1>(panel, ahead, inputs);
}

// Whether any level times any multiplier of a chunk could exceed 127. No encoder writes such a
// multiplier, so the usual kernel saves the clamping.
inline bool needs_clamping(const Panel& panel) {
  float largest_level = 0;
  for (int code = 0; code < 1 << panel.levels->bits; ++code) {
    largest_level = std::max(largest_level, std::abs(panel.levels->table[code]));
  }
  Floats largest = {};
  for (int segment = 0; segment < panel.multipliers.segments(); ++segment) {
    const float* multipliers = panel.multipliers.values + segment * kFactorStride;
    for (int row = 0; row < panel.rows_left; row += kLanes) {
      const Floats magnitudes = magnitude(load<Floats>(multipliers + row));
      largest = magnitudes > largest ? magnitudes : largest;
    }
  }
  bool exceeds = false;
  for (int lane = 0; lane < kLanes; ++lane) exceeds |= largest[lane] * largest_level > 127;
  return exceeds;
}

template <class D>
void gemv_with_multipliers(const Panel& panel, GemvPrefetcher ahead, const Floats* inputs) {
  if (needs_clamping(panel))
    return gemv_float32<D, Multipliers::kRoundedAndClamped>(panel, ahead, inputs);
  gemv_float32<D, Multipliers::kRounded>(panel, ahead, inputs);
}

// The GEMVs and the INT8 GEMM leave the offsets out of their weights. This adds each offset times
// the sum of its segment's inputs.
inline void add_offsets(Panel panel) {
  const int segments = panel.offsets.segments();
  for (; panel.rows_left > 0; advance(panel)) {
    for (int64_t token = 0; token < panel.x.tokens; ++token) {
      const float* input_sums = panel.x.sums + token * segments;
      const float* offsets = panel.offsets.values + panel.first_row;
      float* sums = panel.sums + token * kPanelRows;
      Floats totals[kPanelVectors] = {};
      for (int segment = 0; segment < segments; ++segment, offsets += kFactorStride) {
        GIZQUANT_UNROLL
        for (int vector = 0; vector < kPanelVectors; ++vector) {
          Floats offset = load<Floats>(offsets + row_of(panel, vector));
          totals[vector] = multiply_add(offset, splat(input_sums[segment]), totals[vector]);
        }
      }
      GIZQUANT_UNROLL
      for (int vector = 0; vector < kPanelVectors; ++vector, sums += kLanes) {
        store(sums, load<Floats>(sums) + totals[vector]);
      }
    }
  }
}
