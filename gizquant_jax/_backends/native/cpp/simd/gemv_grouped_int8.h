// The GEMV in INT8, for weights that have a scale for each 16, 32 or 64 inputs. `word_sweeps.h`
// describes a summer.
//
// A quad's even bytes are inputs from the first half of the block, and its odd bytes from the
// second. Codes and inputs are therefore rearranged, so that a product of pairs sums each half of
// the block in its own half of a word. A *stretch* is the 16 or 32 inputs, in each half of the
// block, whose products are summed together.

// Each word's even bytes, and then its odd ones.
GIZQUANT_INLINE Words with_halves_apart(Words words) {
  alignas(16) static constexpr uint8_t kOrder[] = {0, 2,  1, 3,  4,  6,  5,  7,
                                                   8, 10, 9, 11, 12, 14, 13, 15};
  return as<Words>(shuffle(as<Bytes>(words), load_table(kOrder)));
}

GIZQUANT_INLINE Ints low_halves(Halves pairs) { return as<Ints>(as<Words>(pairs) << 16) >> 16; }
GIZQUANT_INLINE Ints high_halves(Halves pairs) { return as<Ints>(pairs) >> 16; }

GIZQUANT_INLINE Words quad_of(const Panel& chunk, int run, int word) {
  return with_halves_apart(splat(chunk.x.words[4 * run + word]));
}

template <int kBits>
struct CodesWithHalvesApart : UnsignedCodes<kBits> {
  GIZQUANT_INLINE explicit CodesWithHalvesApart(const Levels& levels)
      : UnsignedCodes<kBits>(levels) {}

  static GIZQUANT_INLINE Words arrange(Words word) { return with_halves_apart(word); }
};

// The two classes below sum the products of each stretch. Beside a summer's `D`, `Sums`,
// `kWordsInSums` and `initial_sums`, they have:
//   kInputs                          the length of a stretch
//   add(slabs, run, inputs, sums)    adds the products of one quad
//   scaled(sums, first_input, scale) the sum of one half of a stretch, times its inputs' scale

// For integers of up to 6 bits, whose sums stay in 16 bits. They may wrap around on the way, but
// they end as the sums of `code - kMiddle` times the inputs, which fit.
template <int kBits, int kLength>
struct NarrowStretches {
  using D = CodesWithHalvesApart<kBits>;
  static constexpr int kInputs = kLength, kStretches = kBlock / 2 / kInputs;
  static constexpr int kMiddle = 1 << (kBits - 1);
  static constexpr int kWordsInSums = kMiddle * 127 * kInputs <= INT16_MAX ? 4 : 2;
  static_assert(kMiddle * 127 * kInputs * kWordsInSums / 4 <= INT16_MAX);

  struct Sums {
    Halves of_stretch[kStretches];
  };

  D decoder;
  Sums initial_sums;
  Floats middle_products[2 * kStretches];  // The middle code's level times the inputs of each sum.

  GIZQUANT_INLINE NarrowStretches(const Panel& chunk, int word) : decoder(*chunk.levels) {
    const int first_word = word / kWordsInSums * kWordsInSums, runs = 8 / kStretches;
    const float middle_level = static_cast<float>(kMiddle + chunk.levels->lowest);
    for (int stretch = 0; stretch < kStretches; ++stretch) {
      Halves inputs = {};
      for (int quad = 0; quad < runs * kWordsInSums; ++quad) {
        const int run = stretch * runs + quad / kWordsInSums;
        inputs +=
            pair_products(splat(kEveryByte), quad_of(chunk, run, first_word + quad % kWordsInSums));
      }
      initial_sums.of_stretch[stretch] = -(inputs * uint16_t{kMiddle});
      for (int half = 0; half < 2; ++half) {
        const int index = half * kStretches + stretch;
        const float scale = chunk.x.scales[index * kInputs >> chunk.scales.segment_bits];
        middle_products[index] =
            to_floats(half ? high_halves(inputs) : low_halves(inputs)) * middle_level * scale;
      }
    }
  }

  GIZQUANT_INLINE void add(const Slabs<D>& slabs, int run, Words inputs, Sums& sums) const {
    sums.of_stretch[8 * run / kInputs] += pair_products(decoder.unsigned_codes(slabs, run), inputs);
  }

  GIZQUANT_INLINE Floats scaled(const Sums& sums, int first_input, Floats scale) const {
    const int index = first_input / kInputs;
    const Halves both = sums.of_stretch[index % kStretches];
    const Ints sum = index < kStretches ? low_halves(both) : high_halves(both);
    return multiply_add(to_floats(sum), scale, middle_products[index]);
  }
};

// For any int8 levels, whose products are summed in 32 bits.
template <int kBits, int kLength>
struct WideStretches {
  using D = Int8Decoder<kBits>;
  static constexpr int kInputs = kLength, kStretches = kBlock / 2 / kInputs, kWordsInSums = 4;

  // The first half's sum is the difference of these, which are cheaper to add to.
  struct Sums {
    Ints of_both_halves[kStretches], of_second_half[kStretches];
  };

  D decoder;
  Sums initial_sums = {};

  GIZQUANT_INLINE WideStretches(const Panel& chunk, int) : decoder(*chunk.levels) {}

  GIZQUANT_INLINE void add(const Slabs<D>& slabs, int run, Words inputs, Sums& sums) const {
    const int stretch = 8 * run / kInputs;
    const Int8Weights weights(with_halves_apart(decoder.decode_int8(slabs, run)));
    const Halves pairs = weights.pairs(inputs);
    sums.of_both_halves[stretch] = add_halves(sums.of_both_halves[stretch], pairs);
    sums.of_second_half[stretch] += high_halves(pairs);
  }

  GIZQUANT_INLINE Floats scaled(const Sums& sums, int first_input, Floats scale) const {
    const int stretch = first_input / kInputs % kStretches;
    const Ints second = sums.of_second_half[stretch];
    return to_floats(first_input < kBlock / 2 ? sums.of_both_halves[stretch] - second : second) *
           scale;
  }
};

// The next two classes apply the weight's factors to the sums of its groups of `kGroupSize` inputs.

// The scales as `read_factors` has left them. `add_offsets` follows the sweeps.
template <int kLength>
struct ConvertedScales {
  static constexpr int kGroupSize = kLength, kGroups = kBlock / kGroupSize;
  const float* scales[kGroups];

  GIZQUANT_INLINE ConvertedScales(const Sweeps& sweeps, int) {
    for (int group = 0; group < kGroups; ++group) {
      scales[group] = sweeps.panel.scales.of_input(group * kGroupSize);
    }
  }

  GIZQUANT_INLINE Floats add_scaled(const Floats (&sums)[kGroups], int row, Floats total) const {
    GIZQUANT_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      total = multiply_add(sums[group], load<Floats>(scales[group] + row), total);
    }
    return total;
  }
};

// Sub-scales and any sub-mins, which are subtracted with the last word's sums.
template <int kLength>
struct StoredSubScales {
  static constexpr int kGroupSize = kLength, kGroups = kBlock / kGroupSize;
  SubFactors<kGroupSize> scales, mins;
  Floats negated_input_sums[kGroups];
  bool subtracts_mins;

  GIZQUANT_INLINE StoredSubScales(const Sweeps& sweeps, int word)
      : scales(sweeps.weight, sweeps.weight.scales, sweeps.chunk),
        mins(scales),
        negated_input_sums(),
        subtracts_mins(word == 3 && sweeps.weight.offsets.present()) {
    if (!subtracts_mins) return;
    mins = SubFactors<kGroupSize>(sweeps.weight, sweeps.weight.offsets, sweeps.chunk);
    for (int group = 0; group < kGroups; ++group) {
      negated_input_sums[group] = splat(-sweeps.panel.x.sums[group]);
    }
  }

  GIZQUANT_INLINE Floats add_scaled(const Floats (&sums)[kGroups], int row, Floats total) const {
    total = scales.add_weighted(sums, row, total);
    return subtracts_mins ? mins.add_weighted(negated_input_sums, row, total) : total;
  }
};

template <class Stretches, class Scales>
struct GroupSummer : Stretches {
  using Sums = typename Stretches::Sums;

  Scales scales;
  Words inputs[8];  // The quad of each run.
  Floats input_scales[Scales::kGroups];

  GIZQUANT_INLINE GroupSummer(const Sweeps& sweeps, int word)
      : Stretches(sweeps.panel, word), scales(sweeps, word) {
    const Panel& chunk = sweeps.panel;
    for (int run = 0; run < 8; ++run) inputs[run] = quad_of(chunk, run, word);
    for (int group = 0; group < Scales::kGroups; ++group) {
      const int segment = group * Scales::kGroupSize >> chunk.scales.segment_bits;
      input_scales[group] = splat(chunk.x.scales[segment]);
    }
  }

  GIZQUANT_INLINE void add(const Slabs<typename Stretches::D>& slabs, Sums& sums) const {
    GIZQUANT_UNROLL
    for (int step = 0; step < 8; ++step) {
      const int run = run_by_slab(step);
      Stretches::add(slabs, run, inputs[run], sums);
    }
  }

  GIZQUANT_INLINE Floats finish(const Sums& sums, int row, Floats total) const {
    Floats of_groups[Scales::kGroups];
    GIZQUANT_UNROLL
    for (int input = 0; input < kBlock; input += Stretches::kInputs) {
      const int group = input / Scales::kGroupSize;
      const Floats sum = Stretches::scaled(sums, input, input_scales[group]);
      of_groups[group] = input % Scales::kGroupSize ? of_groups[group] + sum : sum;
    }
    return scales.add_scaled(of_groups, row, total);
  }
};

template <class Stretches, class Scales = ConvertedScales<Stretches::kInputs>>
void sweep_groups(const Sweeps& sweeps) {
  WordSweeps<GroupSummer<Stretches, Scales>>::run(sweeps);
}

// It takes the levels that `has_grouped_gemv` accepts.
inline void gemv_grouped_int8(const void* of_chunk) {
  const Sweeps& sweeps = *static_cast<const Sweeps*>(of_chunk);
  const Weight& weight = sweeps.weight;
  const int bits = weight.levels.bits;
  const bool has_long_groups = weight.scales.segment_bits > 4;
  if (gemv_reads_subs(weight)) {
    if (bits == 2) return sweep_groups<NarrowStretches<2, 16>, StoredSubScales<16>>(sweeps);
    if (bits == 3) return sweep_groups<NarrowStretches<3, 16>, StoredSubScales<16>>(sweeps);
    if (bits == 4) return sweep_groups<NarrowStretches<4, 32>, StoredSubScales<32>>(sweeps);
    if (bits == 5) return sweep_groups<NarrowStretches<5, 16>, StoredSubScales<32>>(sweeps);
    return sweep_groups<NarrowStretches<6, 16>, StoredSubScales<16>>(sweeps);
  }
  if (has_narrow_codes(weight.levels)) {
    if (bits == 2) return sweep_groups<NarrowStretches<2, 16>>(sweeps);
    if (bits == 3) return sweep_groups<NarrowStretches<3, 16>>(sweeps);
    if (bits == 4 && has_long_groups) return sweep_groups<NarrowStretches<4, 32>>(sweeps);
    if (bits == 4) return sweep_groups<NarrowStretches<4, 16>>(sweeps);
    if (bits == 5) return sweep_groups<NarrowStretches<5, 16>>(sweeps);
    return sweep_groups<NarrowStretches<6, 16>>(sweeps);
  }
  if (bits == 4 && has_long_groups) return sweep_groups<WideStretches<4, 32>>(sweeps);
  if (bits == 4) return sweep_groups<WideStretches<4, 16>>(sweeps);
  if (has_long_groups) return sweep_groups<WideStretches<8, 32>>(sweeps);
  sweep_groups<WideStretches<8, 16>>(sweeps);
}
