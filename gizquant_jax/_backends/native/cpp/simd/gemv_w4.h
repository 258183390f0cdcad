// The GEMV of W4 for AVX2 and NEON, where `gemv_float.h` would spend most of its time rounding each
// level times its multiplier.
//
// An E4M3 multiplier has only 256 values, so this kernel tabulates the 16 INT8 weights for each,
// and one shuffle looks up a whole group. A shuffle has one table for each 16 bytes, which must
// therefore hold one row: here alone, codes are transposed and sums cross lanes. To keep float32's
// accuracy in integer products, the inputs are 31-bit fixed-point numbers in two int16 halves.

// It is a template so that the other instruction sets compile none of it.
template <Tables>
class W4Gemv {
 public:
  GIZQUANT_INLINE void make_tables(const Levels& levels) {
    uint8_t every_byte[256];
    float multipliers[256];
    for (int byte = 0; byte < 256; ++byte) every_byte[byte] = static_cast<uint8_t>(byte);
    convert_e4m3(reinterpret_cast<const char*>(every_byte), 256, multipliers);
    int32_t numbers[256 * 16];
    for (int place = 0; place < 256 * 16; place += kLanes) {
      Floats values = load<Floats>(levels.table + place % 16) * multipliers[place / 16];
      store(numbers + place, to_ints(round_to_int8(values == values ? values : Floats{})));
    }
    for (int place = 0; place < 256 * 16; ++place) {
      tables_[place] = static_cast<uint8_t>(numbers[place] + kBias);
    }
  }

  // Broadcasts each 8 int16 halves of the token's block to every 16 bytes of a vector.
  GIZQUANT_INLINE void start_block(const Activations& x) {
    for (int index = 0; index < 2 * kBlock / 8; ++index) {
      inputs_[index] = as<Words>(load_table(reinterpret_cast<const uint8_t*>(x.words + 4 * index)));
    }
  }

  __attribute__((noinline)) void run(const Weight& weight, const Chunk& chunk, Panel panel,
                                     Prefetcher ahead) {
    read_multipliers(weight, chunk);
    for (; panel.rows_left > 0; advance(panel)) {
      GIZQUANT_KEEP_LOOP
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        ahead.fetch(kLanes, 4);
        Words sums[2][4] = {};
        sum_rows(panel, vector, sums);
        Floats halves[2];
        GIZQUANT_UNROLL
        for (int half = 0; half < 2; ++half) {
          transpose(sums[half]);
          Ints total = as<Ints>(sums[half][0] + sums[half][1] + sums[half][2] + sums[half][3]);
          halves[half] = to_floats(total - kBias * panel.x.integer_sums[half]);
        }
        Floats product = multiply_add(halves[1], splat(1 / kLowHalfSteps), halves[0]);
        Words greatest = load_widened(greatest_ + panel.first_row + row_of(panel, vector));
        product = greatest == 0xFF ? splat(NAN) : product * *panel.x.scales;
        float* totals = panel.sums + vector * kLanes;
        Floats scale = load_factor(panel, panel.scales, 0, vector);
        store(totals, multiply_add(product, scale, load<Floats>(totals)));
      }
    }
  }

 private:
  // This bias makes the tables unsigned, and so cheaper to widen to int16.
  static constexpr int kBias = 128;

  // Transposes the 4 x 4 words in each 16 bytes of four vectors.
  static GIZQUANT_INLINE void transpose(Words (&words)[4]) {
    GIZQUANT_UNROLL
    for (int round = 0; round < 2; ++round) {
      Words zipped[] = {zip_low_words(words[0], words[2]), zip_high_words(words[0], words[2]),
                        zip_low_words(words[1], words[3]), zip_high_words(words[1], words[3])};
      GIZQUANT_UNROLL
      for (int index = 0; index < 4; ++index) words[index] = zipped[index];
    }
  }

  GIZQUANT_INLINE void read_multipliers(const Weight& weight, const Chunk& chunk) {
    const int rows = chunk.rows;
    std::fill_n(greatest_, rows, 0);
    for (int index = 0; index < kBlock / 16; ++index) {
      int64_t group = (chunk.block * kBlock + 16 * index) / weight.multipliers.group_size;
      const char* bytes = values_of(weight, weight.multipliers, group, chunk);
      for (int row = 0; row < rows; ++row) {
        const uint8_t multiplier = static_cast<uint8_t>(bytes[row]);
        table_places_[index * kShortChunkRows + row] = static_cast<uint16_t>(16 * multiplier);
        greatest_[row] = std::max<uint8_t>(greatest_[row], multiplier | 0x80);
      }
    }
  }

  // The sums of a vector of rows with the high and with the low halves of the inputs.
  GIZQUANT_INLINE void sum_rows(const Panel& panel, int vector, Words (&sums)[2][4]) const {
    constexpr uint32_t kEvenBytes = 0x00FF00FF;
    const int first_row = panel.first_row + row_of(panel, vector);
    GIZQUANT_KEEP_LOOP
    for (int pass = 0; pass < 2; ++pass) {
      const uint16_t* places = table_places_ + pass * kShortChunkRows + first_row;
      GIZQUANT_UNROLL
      for (int upper = 0; upper < 2; ++upper) {
        Words rows[4];
        GIZQUANT_UNROLL
        for (int word = 0; word < 4; ++word) {
          const Slabs<Decoder<4>> slabs(panel, vector, word);
          Words first = slabs[2 * pass], second = slabs[2 * pass + 1];
          rows[word] = upper ? (first >> 8 & kEvenBytes) | (second & ~kEvenBytes)
                             : (first & kEvenBytes) | (second << 8 & ~kEvenBytes);
        }
        transpose(rows);
        GIZQUANT_UNROLL
        for (int part = 0; part < 8; ++part) {
          const int row = part / 2, nibble = part % 2, later_groups = 2 * nibble + 4 * upper;
          Bytes table = load_tables(tables_, places + later_groups * kShortChunkRows + row);
          Bytes codes = as<Bytes>(rows[row] >> 4 * nibble & 0xF * kEveryByte);
          Halves numbers = as<Halves>(shuffle(table, codes));
          GIZQUANT_UNROLL
          for (int half = 0; half < 2; ++half) {
            const Words* x = inputs_ + 16 * half + 2 * (pass + later_groups);
            sums[half][row] = add_int16_products(sums[half][row], as<Words>(numbers & 0xFF), x[0]);
            sums[half][row] = add_int16_products(sums[half][row], as<Words>(numbers >> 8), x[1]);
          }
        }
      }
    }
  }

  Words inputs_[2 * kBlock / 8];
  // For each E4M3 multiplier, the biased INT8 weight of each code.
  alignas(kCacheLine) uint8_t tables_[256 * 16];
  uint16_t table_places_[kBlock / 16 * kShortChunkRows];
  // A table cannot hold a NaN. This is 0xFF for the rows that have one among their multipliers.
  uint8_t greatest_[kShortChunkRows];
};
