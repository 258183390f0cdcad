// Weights from -64 to 63, on an x86 CPU without VNNI. With a bias they are unsigned, and still too
// small for `pair_products` to saturate, so they need none of the work on signs.
//
// The instruction set defines `add_halves`, which adds both int16 halves of each word to its sum.

struct SmallInt8Weights {
  static constexpr int kTokens = Int8Weights::kTokens, kBias = 64;
  Words biased;

  GIZQUANT_INLINE explicit SmallInt8Weights(Words quads)
      : biased(as<Words>(as<Bytes>(quads) + uint8_t{kBias})) {}

  static GIZQUANT_INLINE Ints add_biased(Ints sums, Words weights, Words inputs) {
    return add_halves(sums, pair_products(weights, inputs));
  }

  GIZQUANT_INLINE Ints add(Ints sums, Words inputs) const {
    return add_biased(sums, biased, inputs);
  }
};
