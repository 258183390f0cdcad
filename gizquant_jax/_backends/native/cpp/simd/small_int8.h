// Products with small weights, on an x86 CPU without VNNI. With a bias those are unsigned, and
// still too small for `pair_products` to saturate, so they need none of the work on signs.

GIZQUANT_INLINE Ints add_unsigned_products(Ints sums, Words codes, Words inputs) {
  return add_halves(sums, pair_products(codes, inputs));
}

struct SmallInt8Weights {
  static constexpr int kTokens = Int8Weights::kTokens, kBias = kSmallLevelsBias;
  Words biased;

  GIZQUANT_INLINE explicit SmallInt8Weights(Words quads)
      : biased(as<Words>(as<Bytes>(quads) + uint8_t{kBias})) {}

  GIZQUANT_INLINE Ints add(Ints sums, Words inputs) const {
    return add_unsigned_products(sums, biased, inputs);
  }
};
