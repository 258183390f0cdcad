// Decoding a panel into the cache, where it serves many tokens.

using FloatPanel = Floats[kBlock][kPanelVectors];
using BytePanel = Words[kQuads][kPanelVectors];

// The levels, and if `kScaled` their scales too.
template <class D, bool kScaled>
void expand_floats(const Panel& __restrict panel, FloatPanel& __restrict out) {
  const D decoder(*panel.levels);
  GIZQUANT_UNROLL
  for (int lower_run = 0; lower_run < 4; ++lower_run) {
    Floats scales[2][2][kPanelVectors];
    GIZQUANT_UNROLL
    for (int part = 0; part < 4 * kPanelVectors; ++part) {
      const int upper = part % 2, half = part / 2 % 2, vector = part / 4;
      const int input = 8 * lower_run + 32 * upper + 64 * half;
      scales[upper][half][vector] =
          kScaled ? load_factor(panel, panel.scales, input, vector) : Floats{};
    }
    GIZQUANT_KEEP_LOOP
    for (int word = 0; word < 4; ++word) {
      GIZQUANT_UNROLL
      for (int step = 0; step < 2 * kPanelVectors; ++step) {
        const int upper = step % 2, vector = step / 2, run = lower_run + 4 * upper;
        Quad quad = decoder.decode(Slabs<D>(panel, vector, word), run);
        GIZQUANT_UNROLL
        for (int byte = 0; byte < 4; ++byte) {
          Floats value = quad.levels[byte];
          if (kScaled) value *= scales[upper][byte % 2][vector];
          out[quad_input(4 * run + word, byte)][vector] = value;
        }
      }
    }
  }
}

// Turns levels into weights.
template <bool kGrid>
void apply_factors(const Panel& panel, FloatPanel& values) {
  int segment_bits = std::min(panel.scales.segment_bits, panel.offsets.segment_bits);
  const int length = 1 << std::min(segment_bits, panel.multipliers.segment_bits);
  for (int first = 0; first < kBlock; first += length) {
    Floats scales[kPanelVectors], offsets[kPanelVectors] = {}, multipliers[kPanelVectors] = {};
    GIZQUANT_UNROLL
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      scales[vector] = load_factor(panel, panel.scales, first, vector);
      if (panel.offsets.values) offsets[vector] = load_factor(panel, panel.offsets, first, vector);
      if (kGrid) multipliers[vector] = load_factor(panel, panel.multipliers, first, vector);
    }
    for (int input = first; input < first + length; ++input) {
      GIZQUANT_UNROLL
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        Floats level = values[input][vector];
        if (kGrid) level = round_to_int8(level * multipliers[vector]);
        values[input][vector] = multiply_add(level, scales[vector], offsets[vector]);
      }
    }
  }
}

// The levels as int8 numbers, in the order of `quad_input` or of `regrouped_quad_input`.
template <class D, bool kRegrouped>
void expand_bytes(const Panel& __restrict panel, BytePanel& __restrict out) {
  constexpr uint32_t kEven = 0x00FF00FF;
  const D decoder(*panel.levels);
  GIZQUANT_KEEP_LOOP
  for (int word = 0; word < 4; ++word) {
    GIZQUANT_UNROLL
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      GIZQUANT_UNROLL
      for (int run = 0; run < 8; run += 2) {
        Words first = decoder.decode_bytes(Slabs<D>(panel, vector, word), run);
        Words second = decoder.decode_bytes(Slabs<D>(panel, vector, word), run + 1);
        if constexpr (kRegrouped) {
          Words swapped = (first >> 8 ^ second) & kEven;  // Of first's odd bytes and second's even.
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

// The INT8 grid of some levels, in the order of `quad_input`.
inline void pack_grid(const Panel& panel, const FloatPanel& levels, BytePanel& out) {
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
