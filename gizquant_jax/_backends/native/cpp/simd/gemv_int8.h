// The GEMV in INT8, for weights that have one scale in a block. It uses the `Int8Weights` and the
// `add_unsigned_products` of the namespace that includes it. `word_sweeps.h` describes a summer.

// What the summers of whole blocks share. Their instructions multiply by `level + kBias`.
template <class Decoder, int kBias>
struct BlockSummer {
  using D = Decoder;
  using Sums = Ints;
  static constexpr int kWordsInSums = 4;

  D decoder;
  Words inputs[8];  // The quad of each run.
  Sums initial_sums;
  Floats input_scale;
  const float* scales;

  GIZQUANT_INLINE BlockSummer(const Sweeps& sweeps, int word)
      : decoder(*sweeps.panel.levels),
        initial_sums(Ints{} - kBias * *sweeps.panel.x.integer_sums),
        input_scale(splat(*sweeps.panel.x.scales)),
        scales(sweeps.panel.scales.values) {
    GIZQUANT_UNROLL
    for (int run = 0; run < 8; ++run) inputs[run] = splat(sweeps.panel.x.words[4 * run + word]);
  }

  GIZQUANT_INLINE Floats finish(Sums sums, int row, Floats total) const {
    return multiply_add(to_floats(sums) * input_scale, load<Floats>(scales + row), total);
  }
};

// For levels from -64 to 63. The decoder adds the bias that makes them unsigned, at no cost.
template <class D>
struct SmallLevelsSummer : BlockSummer<D, kSmallLevelsBias> {
  GIZQUANT_INLINE SmallLevelsSummer(const Sweeps& sweeps, int word)
      : BlockSummer<D, kSmallLevelsBias>(sweeps, word) {
    this->decoder.add_bias(kSmallLevelsBias);
  }

  GIZQUANT_INLINE void add(const Slabs<D>& slabs, Ints& sums) const {
    GIZQUANT_UNROLL
    for (int step = 0; step < 8; ++step) {
      const int run = run_by_slab(step);
      sums = add_unsigned_products(sums, this->decoder.decode_int8(slabs, run), this->inputs[run]);
    }
  }
};

// For mirrored codebooks. A magnitude is multiplied by the input or by its negative.
template <class D>
struct MirroredSummer : BlockSummer<D, 0> {
  Bytes negated_inputs[8];

  GIZQUANT_INLINE MirroredSummer(const Sweeps& sweeps, int word) : BlockSummer<D, 0>(sweeps, word) {
    GIZQUANT_UNROLL
    for (int run = 0; run < 8; ++run) negated_inputs[run] = -as<Bytes>(this->inputs[run]);
  }

  GIZQUANT_INLINE void add(const Slabs<D>& slabs, Ints& sums) const {
    GIZQUANT_UNROLL
    for (int step = 0; step < 8; ++step) {
      const int run = run_by_slab(step);
      const Bytes inputs =
          D::signs(slabs, run) < 0 ? negated_inputs[run] : as<Bytes>(this->inputs[run]);
      const Bytes magnitudes = this->decoder.magnitudes(slabs, run);
      sums = add_unsigned_products(sums, as<Words>(magnitudes), as<Words>(inputs));
    }
  }
};

template <class D>
struct AnyLevelsSummer : BlockSummer<D, Int8Weights::kBias> {
  GIZQUANT_INLINE AnyLevelsSummer(const Sweeps& sweeps, int word)
      : BlockSummer<D, Int8Weights::kBias>(sweeps, word) {}

  GIZQUANT_INLINE void add(const Slabs<D>& slabs, Ints& sums) const {
    GIZQUANT_UNROLL
    for (int step = 0; step < 8; ++step) {
      const int run = run_by_slab(step);
      sums = Int8Weights(this->decoder.decode_int8(slabs, run)).add(sums, this->inputs[run]);
    }
  }
};

template <int kBits = 8>
void gemv_int8(const void* of_chunk) {
  const Sweeps& sweeps = *static_cast<const Sweeps*>(of_chunk);
  const Levels& levels = sweeps.weight.levels;
  if constexpr (kBits > 1) {
    if (levels.bits < kBits) return gemv_int8<kBits - 1>(of_chunk);
  }
  if constexpr (kBits == 5 || kBits == 6) {
    if (levels.kind != LevelKind::kIntegers) {
      return WordSweeps<MirroredSummer<MirroredInt8Table<kBits>>>::run(sweeps);
    }
  }
  if constexpr (kBits < 8) {
    if (levels.are_small) return WordSweeps<SmallLevelsSummer<Int8Decoder<kBits>>>::run(sweeps);
  }
  WordSweeps<AnyLevelsSummer<Int8Decoder<kBits>>>::run(sweeps);
}
