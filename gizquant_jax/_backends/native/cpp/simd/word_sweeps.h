// The loop of the INT8 GEMVs, which wait for memory more than for arithmetic.
//
// A *sweep* goes over all rows of a chunk, and reads one of each slab's four words. It follows only
// as many streams of memory as a code has bits, and the eight quads of inputs that it needs can
// stay in registers. A row's integer sums wait in the cache from one sweep to the next.
//
// The class `Summer` does the arithmetic. It has:
//   D                        its decoder
//   Sums                     the integer sums of a vector of rows
//   kWordsInSums             how many sweeps may add to those before they could overflow
//   Summer(sweeps, word)     what the sweep of that word needs
//   initial_sums
//   add(slabs, sums)
//   finish(sums, row, total) `total` plus the scaled sums

template <class Summer>
class WordSweeps {
 public:
  static void run(const Sweeps& sweeps) {
    Sums carried[kChunkRows / kLanes];
    for (int word = 0; word < 4; ++word) sweep(sweeps, word, carried);
  }

 private:
  static constexpr int kRowsOfFactors = 32;  // Their 16-bit factors fill a line.
  using D = typename Summer::D;
  using Sums = typename Summer::Sums;

  static __attribute__((noinline)) void sweep(const Sweeps& sweeps, int word, Sums* carried) {
    const Panel& chunk = sweeps.panel;
    const Summer summer(sweeps, word);
    const bool starts = word % Summer::kWordsInSums == 0;
    const bool finishes = (word + 1) % Summer::kWordsInSums == 0;
    const int rows = chunk.rows_left, rows_ahead = std::min(rows, kRowsAheadOfSweep);
    const int64_t slab_stride = 4 * chunk.word_stride;
    const uint32_t* const codes = chunk.codes + word * chunk.word_stride;
    const uint32_t* const next_codes = word < 3 ? codes + chunk.word_stride : sweeps.next_codes;
    float* const totals = chunk.sums;
    for (int first = 0; first < rows; first += kRowsInLine) {
      const int ahead = first + rows_ahead;
      prefetch_slabs(ahead < rows ? codes + ahead : next_codes + (ahead - rows), slab_stride,
                     D::kBits);
      // The last sweep has the most arithmetic, which hides the fetching of the factors.
      if (word == 3 && first % kRowsOfFactors == 0) {
        sweeps.next_factors.fetch(first, kRowsOfFactors);
      }
      GIZQUANT_UNROLL
      for (int vector = 0; vector < kRowsInLine / kLanes; ++vector) {
        const int row = first + vector * kLanes;
        Sums sums = starts ? summer.initial_sums : carried[vector];
        summer.add(Slabs<D>(codes + row, slab_stride), sums);
        if (finishes) {
          store(totals + row, summer.finish(sums, row, load<Floats>(totals + row)));
        } else {
          carried[vector] = sums;
        }
      }
      carried += kRowsInLine / kLanes;
    }
  }
};
