// The vector layer. In a product with a packed weight, a lane is one of its rows.
//
// An instruction set first defines these constants:
//   kName          as `gq.plan` reports it
//   kLanes         32-bit lanes in a vector
//   kPanelVectors  vectors of rows that are multiplied together
//   kFloatTokens   tokens whose sums for such a panel fit in registers
//   kTables        the best of `Tables` that it has instructions for

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));

constexpr int kPanelRows = kPanelVectors * kLanes;
static_assert(kTileMultiple % kPanelRows == 0);

// Then it defines these operations.

// `a * b + c`, fused where that is faster.
GIZQUANT_INLINE Floats multiply_add(Floats a, Floats b, Floats c);
// The nearest whole number, even on a tie, for magnitudes below 2 ** 22.
GIZQUANT_INLINE Floats round_to_even(Floats values);
// The same from -127 to 127, for any magnitude. NaN stays NaN.
GIZQUANT_INLINE Floats round_to_int8(Floats values);
// `kLanes` narrow numbers, extended with zeros.
GIZQUANT_INLINE Words load_widened(const uint8_t* from);
GIZQUANT_INLINE Words load_widened(const uint16_t* from);
// `kLanes` float16 numbers.
GIZQUANT_INLINE Floats load_float16(const uint16_t* from);
// The minimum of numbers that are not NaN.
GIZQUANT_INLINE Floats lesser(Floats a, Floats b);
// The sum of each word's four bytes, read as int8.
GIZQUANT_INLINE Ints sum_signed_bytes(Words words);
// `words` has a word for each strand of a trellis, starting at strand `first`. Each lane gets the
// word of the strand before its own in their ring.
GIZQUANT_INLINE Words load_previous_strands(const uint32_t* words, int64_t first);

// Unless its tables are `kGathered`, it also defines these. They treat each 16 bytes of a vector
// separately.

// The same 16 bytes in all of a vector.
GIZQUANT_INLINE Bytes load_table(const uint8_t* table);
// `table[index]`, for indices below 16.
GIZQUANT_INLINE Bytes shuffle(Bytes table, Bytes indices);
// `table[index % 16]`, or zero for indices from 128 up.
GIZQUANT_INLINE Bytes shuffle_or_zero(Bytes table, Bytes indices);
// Bytes from `a` and `b` in turn, out of their low or their high 8 bytes.
GIZQUANT_INLINE Bytes zip_low_bytes(Bytes a, Bytes b);
GIZQUANT_INLINE Bytes zip_high_bytes(Bytes a, Bytes b);
// Each two unsigned codes below 128 times their int8 inputs, summed into an int16.
GIZQUANT_INLINE Halves pair_products(Words codes, Words inputs);
// `sums` plus both int16 halves of each word.
GIZQUANT_INLINE Ints add_halves(Ints sums, Halves halves);
// `sums` plus the four products of such codes and inputs in each lane.
GIZQUANT_INLINE Ints add_unsigned_products(Ints sums, Words codes, Words inputs);
// `Int8Weights` adds the products of weights that multiply many tokens, as `gemm_int8.h` describes.
struct Int8Weights;

// For `kShuffled` tables:

// In the nth 16 bytes, the table at `tables + places[4 * n]`.
GIZQUANT_INLINE Bytes load_tables(const uint8_t* tables, const uint16_t* places);
// Like `zip_low_bytes` and `zip_high_bytes`, for elements of 2 and of 4 bytes.
GIZQUANT_INLINE Bytes zip_low_halves(Bytes a, Bytes b);
GIZQUANT_INLINE Bytes zip_high_halves(Bytes a, Bytes b);
GIZQUANT_INLINE Words zip_low_words(Words a, Words b);
GIZQUANT_INLINE Words zip_high_words(Words a, Words b);
// `sums` plus the products of int16 numbers, each added to any lane of its 16 bytes.
GIZQUANT_INLINE Words add_int16_products(Words sums, Words a, Words b);

// For `kPermuted` tables: `table[index % 16]` in each lane, or `index % 32` of two vectors.
GIZQUANT_INLINE Floats permute(Floats table, Words indices);
GIZQUANT_INLINE Floats permute(Floats low, Floats high, Words indices);

// The rest is the same everywhere.

template <class To, class From>
GIZQUANT_INLINE To as(From vector) {
  return reinterpret_cast<To>(vector);
}

template <class Vector>
GIZQUANT_INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
GIZQUANT_INLINE void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// Subtracting zero changes no float, where adding it would change -0.
GIZQUANT_INLINE Floats splat(float value) { return value - Floats{}; }
GIZQUANT_INLINE Words splat(uint32_t value) { return value + Words{}; }

GIZQUANT_INLINE Floats to_floats(Ints numbers) { return __builtin_convertvector(numbers, Floats); }
GIZQUANT_INLINE Ints to_ints(Floats values) { return __builtin_convertvector(values, Ints); }

// Each lane gets the value of the lane whose number differs from its own in the bit `kBit`.
template <int kBit, class Vector>
GIZQUANT_INLINE Vector swap_lanes(Vector values) {
  Vector swapped;
  GIZQUANT_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) swapped[lane] = values[lane ^ kBit];
  return swapped;
}

template <int kBit = kLanes / 2, class Vector>
GIZQUANT_INLINE auto sum_of_lanes(Vector values) {
  values += swap_lanes<kBit>(values);
  if constexpr (kBit > 1) {
    return sum_of_lanes<kBit / 2>(values);
  } else {
    return +values[0];
  }
}

template <int kBit = kLanes / 2, class Vector>
GIZQUANT_INLINE auto largest_lane(Vector values) {
  const Vector others = swap_lanes<kBit>(values);
  values = others > values ? others : values;
  if constexpr (kBit > 1) {
    return largest_lane<kBit / 2>(values);
  } else {
    return +values[0];
  }
}

constexpr uint32_t kSignBit = 0x80000000, kHighHalf = 0xFFFF0000, kEveryByte = 0x01010101;

GIZQUANT_INLINE Floats magnitude(Floats values) {
  return as<Floats>(as<Words>(values) & ~kSignBit);
}

// The bfloat16 numbers in the low and in the high half of each word.
GIZQUANT_INLINE Floats low_bfloat16(Words pairs) { return as<Floats>(pairs << 16); }
GIZQUANT_INLINE Floats high_bfloat16(Words pairs) { return as<Floats>(pairs & kHighHalf); }

// The nearest bfloat16, in the low half of each word.
GIZQUANT_INLINE Words to_bfloat16(Floats values) {
  Words bits = as<Words>(values);
  return values == values ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : splat(0x7FC0u);
}

// Converts the float16 in the high half of each word, whose low half is zero. No step yields a
// float32 subnormal, because XLA's threads flush those to zero.
GIZQUANT_INLINE Floats widen_float16(Words leading) {
  constexpr int kBias = 15, kShift = 3, kInfinity = 0x7C000000;
  constexpr float kLeastNormal = 1.0f / (1 << (kBias - 1));
  Ints fields = as<Ints>(leading & ~kSignBit) >> kShift;
  Floats value = as<Floats>(fields + ((127 - kBias) << 23));
  value = fields < (1 << 23) ? multiply_add(value, splat(2.0f), splat(-kLeastNormal)) : value;
  Ints not_finite = (fields >= (kInfinity >> kShift)) & 0x7F800000;
  return as<Floats>(as<Words>(value) | as<Words>(not_finite) | (leading & kSignBit));
}

// The exponent 255 is NaN. 0 stands for 2 ** -127, a subnormal that XLA's threads take for zero.
GIZQUANT_INLINE Floats widen_e8m0(Words exponents) {
  return as<Floats>(exponents << 23 | as<Words>(exponents == 255));
}

// The first row of one of a panel's vectors. If the weight ends within the panel, the missing
// vector reads the first one's rows again, and its sums are never used.
GIZQUANT_INLINE int row_of(const Panel& panel, int vector) {
  return kPanelRows > kRowMultiple && panel.rows_left < kPanelRows ? 0 : vector * kLanes;
}

// A factor of one input, for a vector of the panel's rows.
GIZQUANT_INLINE Floats load_factor(const Panel& panel, const Factor& factor, int input,
                                   int vector) {
  return load<Floats>(factor.of_input(input) + panel.first_row + row_of(panel, vector));
}
