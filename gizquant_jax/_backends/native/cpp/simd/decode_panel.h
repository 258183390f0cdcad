// Decoding a panel into the cache, from where a GEMM multiplies it by many tokens.

using FloatPanel = Floats[kBlock][kPanelVectors];
using Int8Panel = Words[kQuads][kPanelVectors];

// Decodes the runs `lower_run` and `lower_run + 4`, for `D::kVectors` of the panel's vectors.
template <class D, bool kScaled>
GIZQUANT_INLINE void decode_runs(const D& decoder, const Panel& __restrict panel, int first_vector,
                                 int lower_run, FloatPanel& __restrict out) {
  Floats scales[2][2][D::kVectors];
  GIZQUANT_UNROLL
  for (int part = 0; part < 4 * D::kVectors; ++part) {
    const int upper = part % 2, half = part / 2 % 2, vector = part / 4;
    const int input = 8 * lower_run + 32 * upper + 64 * half;
    scales[upper][half][vector] =
        kScaled ? load_factor(panel, panel.scales, input, first_vector + vector) : Floats{};
  }
  GIZQUANT_KEEP_LOOP
  for (int word = 0; word < 4; ++word) {
    GIZQUANT_UNROLL
    for (int step = 0; step < 2 * D::kVectors; ++step) {
      const int upper = step % 2, vector = step / 2, run = lower_run + 4 * upper;
      Quad quad = decoder.decode(Slabs<D>(panel, first_vector + vector, word), run);
      GIZQUANT_UNROLL
      for (int byte = 0; byte < 4; ++byte) {
        Floats value = quad.levels[byte];
        if (kScaled) value *= scales[upper][byte % 2][vector];
        out[quad_input(4 * run + word, byte)][first_vector + vector] = value;
      }
    }
  }
}

// Writes the panel's levels, times their scales if `kScaled`.
template <class D, bool kScaled>
void decode_to_floats(const Panel& __restrict panel, FloatPanel& __restrict out) {
  const D decoder(*panel.levels);
  for (int vector = 0; vector < kPanelVectors; vector += D::kVectors) {
    // Unrolling turns the shifts of narrow planes into constants. At 4 and 8 bits it would only
    // lengthen the build.
    if constexpr (D::kBits != 4 && D::kBits != 8) {
      GIZQUANT_UNROLL
      for (int run = 0; run < 4; ++run) decode_runs<D, kScaled>(decoder, panel, vector, run, out);
    } else {
      GIZQUANT_KEEP_LOOP
      for (int run = 0; run < 4; ++run) decode_runs<D, kScaled>(decoder, panel, vector, run, out);
    }
  }
}

// Turns a panel of levels into weights.
template <bool kMultipliers>
void apply_factors(const Panel& panel, FloatPanel& values) {
  int segment_bits = std::min(panel.scales.segment_bits, panel.offsets.segment_bits);
  const int length = 1 << std::min(segment_bits, panel.multipliers.segment_bits);
  for (int first = 0; first < kBlock; first += length) {
    Floats scales[kPanelVectors], offsets[kPanelVectors] = {}, multipliers[kPanelVectors] = {};
    GIZQUANT_UNROLL
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      scales[vector] = load_factor(panel, panel.scales, first, vector);
      if (panel.offsets.values) offsets[vector] = load_factor(panel, panel.offsets, first, vector);
      if (kMultipliers) multipliers[vector] = load_factor(panel, panel.multipliers, first, vector);
    }
    for (int input = first; input < first + length; ++input) {
      GIZQUANT_UNROLL
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        Floats level = values[input][vector];
        if (kMultipliers) level = round_to_int8(level * multipliers[vector]);
        values[input][vector] = multiply_add(level, scales[vector], offsets[vector]);
      }
    }
  }
}

// Writes the levels as int8 numbers, in the order of `quad_input` or of `regrouped_quad_input`.
template <class D, bool kRegrouped>
void decode_to_int8(const Panel& __restrict panel, Int8Panel& __restrict out) {
  constexpr uint32_t kEven = 0x00FF00FF;
  const D decoder(*panel.levels);
  GIZQUANT_KEEP_LOOP
  for (int word = 0; word < 4; ++word) {
    GIZQUANT_UNROLL
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      GIZQUANT_UNROLL
      for (int run = 0; run < 8; run += 2) {
        Words first = decoder.decode_int8(Slabs<D>(panel, vector, word), run);
        Words second = decoder.decode_int8(Slabs<D>(panel, vector, word), run + 1);
        if constexpr (kRegrouped) {
          // Three XORs exchange the odd bytes of `first` with the even bytes of `second`.
          Words swapped = (first >> 8 ^ second) & kEven;
          out[2 * run + word][vector] = first ^ swapped << 8;
          out[2 * run + 16 + word][vector] = second ^ swapped;
        } else {
          out[4 * run + word][vector] = first;
          out[4 * run + 4 + word][vector] = second;
        }
      }
    }
  }
}

// Writes W4's INT8 weights, each a level times its multiplier, in the order of `quad_input`.
inline void multiply_to_int8(const Panel& panel, const FloatPanel& levels, Int8Panel& out) {
  for (int quad = 0; quad < kQuads; ++quad) {
    GIZQUANT_UNROLL
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      Words bytes = {};
      GIZQUANT_UNROLL
      for (int byte = 0; byte < 4; ++byte) {
        int input = quad_input(quad, byte);
        Floats multiplier = load_factor(panel, panel.multipliers, input, vector);
        Ints number = to_ints(round_to_int8(levels[input][vector] * multiplier));
        bytes |= (as<Words>(number) & 0xFF) << 8 * byte;
      }
      out[quad][vector] = bytes;
    }
  }
}
