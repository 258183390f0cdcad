// Decoders, which turn words of codes into levels. docs/glossary.md draws slabs, runs and planes.
//
// A block has 16 runs of 8 inputs, but run `r + 8` is decoded with run `r`, so `run` is below 8.
// A decoder has:
//   kBits                     the width of its codes
//   kVectors                  how many vectors of rows its kernels unroll
//   arrange(word)             a reordering of each vector of words as it is loaded
//   decode(slabs, run)        the levels of quad `4 * run + word`, where `word` is that of `slabs`
//   decode_int8(slabs, run)   the same as int8 numbers, in the decoders that INT8 products use
//   add_bias(bias)            makes all those numbers greater by `bias`

struct Quad {
  Floats levels[4];
};

// The words of a block that have one index within their slabs, for a vector of rows.
template <class D>
class Slabs {
 public:
  GIZQUANT_INLINE Slabs(const Panel& panel, int vector, int word)
      : first_(panel.codes + word * panel.word_stride + row_of(panel, vector)),
        stride_(4 * panel.word_stride) {}

  GIZQUANT_INLINE Slabs(const uint32_t* first, int64_t stride) : first_(first), stride_(stride) {}

  GIZQUANT_INLINE const uint32_t* address(int slab) const { return first_ + slab * stride_; }
  GIZQUANT_INLINE Words operator[](int slab) const {
    return D::arrange(load<Words>(address(slab)));
  }

 private:
  const uint32_t* first_;
  int64_t stride_;
};

// The runs in the order 0, 4, 1, 5 and so on, in which a 4-bit plane's slabs are used up one by
// one.
constexpr int run_by_slab(int step) { return step / 2 + 4 * (step % 2); }

// The `kWidth` bits that a run has in each byte of a slab, moved to start at bit `place`.
template <int kWidth>
GIZQUANT_INLINE Words field_of(Words slab, int run, int place) {
  const int from = run / kWidth * kWidth;
  const Words moved = from >= place ? slab >> (from - place) : slab << (place - from);
  return moved & (((1u << kWidth) - 1) << place) * kEveryByte;
}

// The plane of `kWidth` bits of a quad's codes, at `shift` bits above its position in a code.
template <int kWidth, class D>
GIZQUANT_INLINE Words plane_of(const Slabs<D>& slabs, int run, int shift = 0) {
  if constexpr ((D::kBits & kWidth) == 0) {
    return Words{};
  } else {
    constexpr int kStart = D::kBits & ~(2 * kWidth - 1);
    return field_of<kWidth>(slabs[kStart + run % kWidth], run, kStart + shift);
  }
}

// The codes of a quad, one in each byte.
template <class D>
GIZQUANT_INLINE Words codes_of(const Slabs<D>& slabs, int run) {
  return plane_of<8>(slabs, run) | plane_of<4>(slabs, run) | plane_of<2>(slabs, run) |
         plane_of<1>(slabs, run);
}

template <int kCodeBits>
struct Decoder {
  static constexpr int kBits = kCodeBits, kVectors = kPanelVectors;
  static GIZQUANT_INLINE Words arrange(Words word) { return word; }
};

// A shuffle looks up one byte of each level, and zips then join those bytes. A zip moves bytes
// between four lanes, so the codes are first put in an order that the zips undo.
alignas(16) constexpr uint8_t kOrderForTwoBytes[] = {0, 1, 4, 5, 8,  9,  12, 13,
                                                     2, 3, 6, 7, 10, 11, 14, 15};
alignas(16) constexpr uint8_t kEvenBytesFirst[] = {0, 2, 4, 6, 8, 10, 12, 14,
                                                   1, 3, 5, 7, 9, 11, 13, 15};
alignas(16) constexpr uint8_t kOrderForFourBytes[] = {0, 4, 8,  12, 1, 5, 9,  13,
                                                      2, 6, 10, 14, 3, 7, 11, 15};

template <int kBits>
struct BFloat16Shuffles : Decoder<kBits> {
  static GIZQUANT_INLINE Words arrange(Words word) {
    return as<Words>(shuffle(as<Bytes>(word), load_table(kOrderForTwoBytes)));
  }

  static GIZQUANT_INLINE Quad join(Bytes low, Bytes high) {
    Words first = as<Words>(zip_low_bytes(low, high)), last = as<Words>(zip_high_bytes(low, high));
    return {{low_bfloat16(first), high_bfloat16(first), low_bfloat16(last), high_bfloat16(last)}};
  }
};

template <int kBits>
struct SmallBF16Table : BFloat16Shuffles<kBits> {
  Bytes low, high;

  GIZQUANT_INLINE explicit SmallBF16Table(const Levels& levels)
      : low(load_table(levels.byte_tables[2])), high(load_table(levels.byte_tables[3])) {}

  GIZQUANT_INLINE Quad decode(const Slabs<SmallBF16Table>& slabs, int run) const {
    Bytes codes = as<Bytes>(codes_of(slabs, run));
    return this->join(shuffle(low, codes), shuffle(high, codes));
  }
};

template <int kBits>
struct MirroredTable : BFloat16Shuffles<kBits> {
  const Levels& levels;

  GIZQUANT_INLINE explicit MirroredTable(const Levels& levels) : levels(levels) {}

  GIZQUANT_INLINE Quad decode(const Slabs<MirroredTable>& slabs, int run) const {
    constexpr int kMagnitudes = 1 << (kBits - 1);
    Words codes = codes_of(slabs, run);
    Bytes index = as<Bytes>(codes & (kMagnitudes - 1) * kEveryByte);
    Bytes low = {}, high = as<Bytes>(codes << (8 - kBits) & 0x80 * kEveryByte);
    // Each table holds the XOR of 16 magnitudes with the 16 before. A code takes from every table
    // up to its own; after that its index is negative, and the shuffle gives zero.
    GIZQUANT_UNROLL
    for (int table = 0; table < kMagnitudes / 16; ++table, index -= 16) {
      low ^= shuffle_or_zero(load_table(levels.byte_tables[2 * table]), index);
      high ^= shuffle_or_zero(load_table(levels.byte_tables[2 * table + 1]), index);
    }
    return this->join(low, high);
  }
};

// E4M3 and E5M2. Shifts turn a code into a bfloat16, and a shuffle corrects the exceptions.
template <int kBits>
struct ByteFloats : BFloat16Shuffles<kBits> {
  Bytes low_changes, high_changes;
  Words to_low, to_high, low_mask, high_mask, bias;

  GIZQUANT_INLINE explicit ByteFloats(const Levels& levels)
      : low_changes(load_table(levels.byte_tables[0])),
        high_changes(load_table(levels.byte_tables[1])),
        to_low(splat(static_cast<uint32_t>(levels.float_shift))),
        to_high(8 - to_low),
        low_mask(splat((0xFF << levels.float_shift & 0xFF) * kEveryByte)),
        high_mask(splat((0x7F >> (8 - levels.float_shift)) * kEveryByte)),
        bias(splat(levels.float_bias * kEveryByte)) {}

  GIZQUANT_INLINE Quad decode(const Slabs<ByteFloats>& slabs, int run) const {
    const Words codes = slabs[run];
    const Bytes wrapped = (as<Bytes>(codes) + uint8_t{kExceptionsAtTop}) & uint8_t{0x7F};
    const Bytes place = wrapped + uint8_t{128 - 16};  // Below 128 only for the exceptions.
    const Words low = codes << to_low & low_mask;
    const Words high = ((codes >> to_high & high_mask) + bias) | (codes & 0x80 * kEveryByte);
    return this->join(as<Bytes>(low) ^ shuffle_or_zero(low_changes, place),
                      as<Bytes>(high) ^ shuffle_or_zero(high_changes, place));
  }
};

template <int kBits>
struct SmallTable : Decoder<kBits> {
  Bytes tables[4];

  GIZQUANT_INLINE explicit SmallTable(const Levels& levels) {
    for (int byte = 0; byte < 4; ++byte) tables[byte] = load_table(levels.byte_tables[byte]);
  }

  static GIZQUANT_INLINE Words arrange(Words word) {
    return as<Words>(shuffle(as<Bytes>(word), load_table(kOrderForFourBytes)));
  }

  GIZQUANT_INLINE Quad decode(const Slabs<SmallTable>& slabs, int run) const {
    Bytes codes = as<Bytes>(codes_of(slabs, run));
    Bytes byte0 = shuffle(tables[0], codes), byte1 = shuffle(tables[1], codes);
    Bytes byte2 = shuffle(tables[2], codes), byte3 = shuffle(tables[3], codes);
    Bytes first_low = zip_low_bytes(byte0, byte1), first_high = zip_low_bytes(byte2, byte3);
    Bytes last_low = zip_high_bytes(byte0, byte1), last_high = zip_high_bytes(byte2, byte3);
    return {{as<Floats>(zip_low_halves(first_low, first_high)),
             as<Floats>(zip_high_halves(first_low, first_high)),
             as<Floats>(zip_low_halves(last_low, last_high)),
             as<Floats>(zip_high_halves(last_low, last_high))}};
  }
};

template <int kBits>
struct PermutedTable : Decoder<kBits> {
  Floats table;

  GIZQUANT_INLINE explicit PermutedTable(const Levels& levels)
      : table(load<Floats>(levels.table)) {}

  GIZQUANT_INLINE Quad decode(const Slabs<PermutedTable>& slabs, int run) const {
    // A permutation ignores all but the low four bits of an index, so 4-bit codes need no mask.
    Words codes = kBits == 4 ? slabs[run % 4] >> run / 4 * 4 : codes_of(slabs, run);
    return {{permute(table, codes), permute(table, codes >> 8), permute(table, codes >> 16),
             permute(table, codes >> 24)}};
  }
};

// Any table, for 8-bit codes. Its code is long, so it is compiled for this one width, and
// `widen_codes` brings narrower codes to it.
template <Tables kKind = kTables>
struct AnyTable : Decoder<8> {
  // Measured on x86, unrolling over vectors is worth its time to compile only with AVX2.
  static constexpr int kVectors = kKind == Tables::kShuffled ? kPanelVectors : 1;
  const float* table;

  GIZQUANT_INLINE explicit AnyTable(const Levels& levels) : table(levels.table) {}

  GIZQUANT_INLINE Quad decode(const Slabs<AnyTable>& slabs, int run) const {
    const uint8_t* codes = reinterpret_cast<const uint8_t*>(slabs.address(run));
    Quad quad = {};
    GIZQUANT_UNROLL
    for (int byte = 0; byte < 4; ++byte) {
      if constexpr (kKind == Tables::kPermuted) {
        quad.levels[byte] = permute_among<256>(table, slabs[run] >> 8 * byte);
      } else {
        GIZQUANT_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) {
          quad.levels[byte][lane] = table[codes[4 * lane + byte]];
        }
      }
    }
    return quad;
  }

 private:
  // `levels[code % kCount]` in each lane. One bit of the code chooses between two halves.
  template <int kCount>
  static GIZQUANT_INLINE Floats permute_among(const float* levels, Words codes) {
    if constexpr (kCount == 2 * kLanes) {
      return permute(load<Floats>(levels), load<Floats>(levels + kLanes), codes);
    } else {
      const Floats low = permute_among<kCount / 2>(levels, codes);
      const Floats high = permute_among<kCount / 2>(levels + kCount / 2, codes);
      return (codes & kCount / 2) == 0 ? low : high;
    }
  }
};

// Writes the codes of a chunk as 8-bit codes, whose words are `kWidenedStride` apart.
template <int kBits>
void widen_codes(Panel chunk, uint32_t* bytes) {
  for (; chunk.rows_left > 0; advance(chunk, kLanes), bytes += kLanes) {
    GIZQUANT_KEEP_LOOP
    for (int word = 0; word < 4; ++word) {
      const Slabs<Decoder<kBits>> slabs(chunk, 0, word);
      GIZQUANT_UNROLL
      for (int run = 0; run < 8; ++run) {
        store(bytes + (4 * run + word) * kWidenedStride, codes_of(slabs, run));
      }
    }
  }
}

template <int kBits>
struct SmallInt8Table : Decoder<kBits> {
  Bytes table;

  GIZQUANT_INLINE explicit SmallInt8Table(const Levels& levels)
      : table(load_table(levels.int8_table)) {}

  GIZQUANT_INLINE void add_bias(uint8_t bias) { table += bias; }

  GIZQUANT_INLINE Words decode_int8(const Slabs<SmallInt8Table>& slabs, int run) const {
    return as<Words>(shuffle(table, as<Bytes>(codes_of(slabs, run))));
  }
};

template <int kBits>
struct Integers : Decoder<kBits> {
  Words flip, lowest;

  GIZQUANT_INLINE explicit Integers(const Levels& levels)
      : flip(splat(levels.flip * kEveryByte)), lowest(splat((levels.lowest & 0xFF) * kEveryByte)) {}

  GIZQUANT_INLINE void add_bias(uint8_t bias) { lowest = as<Words>(as<Bytes>(lowest) + bias); }

  GIZQUANT_INLINE Words decode_int8(const Slabs<Integers>& slabs, int run) const {
    return as<Words>(as<Bytes>(codes_of(slabs, run) ^ flip) + as<Bytes>(lowest));
  }

  GIZQUANT_INLINE Quad decode(const Slabs<Integers>& slabs, int run) const {
    Words bytes = decode_int8(slabs, run);
    return {{to_floats(as<Ints>(bytes << 24) >> 24), to_floats(as<Ints>(bytes << 16) >> 24),
             to_floats(as<Ints>(bytes << 8) >> 24), to_floats(as<Ints>(bytes) >> 24)}};
  }
};

// 16 or 32 magnitudes, and a sign in a code's top bit.
template <int kBits>
struct MirroredInt8Table : Decoder<kBits> {
  using Signed = int8_t __attribute__((vector_size(4 * kLanes)));
  Bytes tables[2];

  GIZQUANT_INLINE explicit MirroredInt8Table(const Levels& levels)
      : tables{load_table(levels.int8_table), load_table(levels.int8_table + 16)} {}

  GIZQUANT_INLINE Bytes magnitudes(const Slabs<MirroredInt8Table>& slabs, int run) const {
    const Bytes index = as<Bytes>(plane_of<4>(slabs, run));
    if constexpr (kBits == 5) return shuffle(tables[0], index);
    return bit_on_top(slabs, run, 4) < 0 ? shuffle(tables[1], index) : shuffle(tables[0], index);
  }

  // Bytes that are negative where the levels are.
  static GIZQUANT_INLINE Signed signs(const Slabs<MirroredInt8Table>& slabs, int run) {
    return bit_on_top(slabs, run, kBits - 1);
  }

  GIZQUANT_INLINE Words decode_int8(const Slabs<MirroredInt8Table>& slabs, int run) const {
    const Bytes negative = as<Bytes>(signs(slabs, run) < 0);
    return as<Words>((magnitudes(slabs, run) ^ negative) - negative);
  }

 private:
  // One of a code's upper bits, at the top of its byte. That is all that selects, so the rest needs
  // no mask.
  static GIZQUANT_INLINE Signed bit_on_top(const Slabs<MirroredInt8Table>& slabs, int run,
                                           int bit) {
    constexpr int kWidth = kBits - 4;
    const int place = run / kWidth * kWidth + bit - 4;
    return as<Signed>(slabs[4 + run % kWidth] << (7 - place));
  }
};

template <int kBits>
using Int8Decoder = std::conditional_t<(kBits > 4), Integers<kBits>, SmallInt8Table<kBits>>;

// What the decoders of integers share that leave `lowest` to their kernel.
template <int kBits>
struct UnsignedCodes : Decoder<kBits> {
  GIZQUANT_INLINE explicit UnsignedCodes(const Levels& levels)
      : flip_(splat((levels.flip >> kTopStart) * (0xFFFFFFFF / ((1u << kTopWidth) - 1)))) {}

  // `code ^ flip` in each byte of a quad, moved up by `shift` bits.
  template <class D>
  GIZQUANT_INLINE Words unsigned_codes(const Slabs<D>& slabs, int run, int shift = 0) const {
    const Words top = slabs[kTopStart + run % kTopWidth] ^ flip_;
    Words codes = field_of<kTopWidth>(top, run, kTopStart + shift);
    if constexpr (kTopWidth < 4) codes |= plane_of<4>(slabs, run, shift);
    if constexpr (kTopWidth < 2) codes |= plane_of<2>(slabs, run, shift);
    return codes;
  }

 private:
  // The narrowest plane has a code's top bits, which are the only ones that `flip` may change.
  static constexpr int kTopWidth = kBits & -kBits, kTopStart = kBits - kTopWidth;
  Words flip_;
};

// The cheapest decoder of integers, for the GEMV. It writes each code into the mantissa of a
// bfloat16 between 128 and 256, two to a word. It reads the upper one as a float32 without masking
// off the lower, which only adds a small multiple of the lower code. So its results are not the
// levels, but are affine in them, and `broadcast_for_mantissas` adjusts the inputs to match.
template <int kBits>
struct MantissaIntegers : UnsignedCodes<kBits> {
  static constexpr int kShift = 7 - kBits;
  static constexpr uint8_t kHighByte = 0x43;  // Of the bfloat16 128.

  GIZQUANT_INLINE explicit MantissaIntegers(const Levels& levels) : UnsignedCodes<kBits>(levels) {}

  static GIZQUANT_INLINE Words arrange(Words word) {
    return as<Words>(shuffle(as<Bytes>(word), load_table(kEvenBytesFirst)));
  }

  GIZQUANT_INLINE Quad decode(const Slabs<MantissaIntegers>& slabs, int run) const {
    const Words codes = this->unsigned_codes(slabs, run, kShift);
    const Bytes high_bytes = Bytes{} + kHighByte;
    const Words near = as<Words>(zip_low_bytes(as<Bytes>(codes), high_bytes));
    const Words far = as<Words>(zip_high_bytes(as<Bytes>(codes), high_bytes));
    return {{low_bfloat16(near), low_bfloat16(far), as<Floats>(near), as<Floats>(far)}};
  }
};

template <class D>
constexpr bool kIsMantissa = std::is_same_v<D, MantissaIntegers<D::kBits>>;

template <LevelKind kType>
struct HalfFloats : Decoder<16> {
  GIZQUANT_INLINE explicit HalfFloats(const Levels&) {}

  static GIZQUANT_INLINE Floats widen(Words leading) {
    return kType == LevelKind::kF16 ? widen_float16(leading) : as<Floats>(leading);
  }

  GIZQUANT_INLINE Quad decode(const Slabs<HalfFloats>& slabs, int run) const {
    Words near = slabs[run], far = slabs[run + 8];
    return {{widen(near << 16), widen(far << 16), widen(near & kHighHalf), widen(far & kHighHalf)}};
  }
};
