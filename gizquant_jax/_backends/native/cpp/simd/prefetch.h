// Fetching a weight from memory before it is needed. A panel reads one line from each of many
// distant places, which a CPU's own prefetcher follows badly.

// Into the second-level cache. The address need not be valid.
GIZQUANT_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// Asks for one line from each page of a tile's block. Finding a page can take longer than
// the short lead of `StreamPrefetcher` hides.
inline void touch_pages(const Weight& weight, int64_t block, int64_t first_row, int64_t rows) {
  const int words = 4 * weight.levels.bits;
  uintptr_t start =
      reinterpret_cast<uintptr_t>(weight.codes) + 4 * (block * words * weight.rows + first_row);
  for (int word = 0; word < words; ++word, start += 4 * weight.rows) {
    for (uintptr_t address = start; address < start + 4 * rows; address = (address | 4095) + 1)
      prefetch(address);
  }
}

// Where the scales and other factors of a chunk lie: a run of memory for each group.
class FactorRuns {
 public:
  GIZQUANT_INLINE FactorRuns(const Weight& weight, const Chunk& chunk) {
    for (const ScaleArray* scale_array :
         {&weight.scales, &weight.offset_array(), &weight.multipliers}) {
      if (!scale_array->present()) continue;
      int64_t groups = std::max<int64_t>(kBlock / scale_array->group_size, 1);
      add(weight, *scale_array, chunk.block * kBlock / scale_array->group_size, groups, chunk);
    }
    if (weight.subs.present()) {
      int64_t words = weight.subs.groups / weight.scales.groups;
      int64_t superblock = chunk.block * kBlock / weight.scales.group_size;
      add(weight, weight.subs, superblock * words, words, chunk);
    }
  }

  GIZQUANT_INLINE void fetch(int first_row, int rows) const {
    for (const Run* run = runs_; run < runs_ + count_; ++run) {
      const uintptr_t start = run->start + first_row * run->bytes_in_row;
      for (int byte = 0; byte < rows * run->bytes_in_row; byte += kCacheLine) {
        prefetch(start + byte);
      }
    }
  }

 private:
  struct Run {
    uintptr_t start;
    int bytes_in_row;
  };
  // Only tiny groups have more, and for those the arithmetic takes longer than the memory.
  static constexpr int kMostRuns = 24;

  GIZQUANT_INLINE void add(const Weight& weight, const ScaleArray& scale_array, int64_t first_group,
                           int64_t groups, const Chunk& chunk) {
    for (int64_t group = 0; group < groups && count_ < kMostRuns; ++group) {
      const char* values = values_of(weight, scale_array, first_group + group, chunk);
      runs_[count_++] = {reinterpret_cast<uintptr_t>(values),
                         static_cast<int>(size_of(scale_array.dtype))};
    }
  }

  Run runs_[kMostRuns];
  int count_ = 0;
};

// Fetches the codes of a chunk bit by bit, in the order of their addresses.
class Prefetcher {
 public:
  GIZQUANT_INLINE Prefetcher(const Weight& weight, const Chunk& chunk)
      : word_(reinterpret_cast<uintptr_t>(codes_of(weight, chunk))),
        word_stride_(4 * weight.rows),
        bytes_in_word_(4 * chunk.rows) {}

  // If a tile has all the rows, its codes are one run of memory, which is faster still to fetch
  // from start to end. This fetches the part of a block that stands for the rows from `first_row`.
  GIZQUANT_INLINE Prefetcher(const Weight& weight, int64_t block, int64_t first_row)
      : word_(reinterpret_cast<uintptr_t>(weight.codes) +
              16 * weight.levels.bits * (block * weight.rows + first_row)),
        word_stride_(0),
        bytes_in_word_(UINTPTR_MAX) {}

  // As much as `rows` rows of codes of this width take up.
  GIZQUANT_INLINE void fetch(int rows, int bits) {
    for (int lines = rows * bits / 4; lines > 0; lines -= 2) {
      prefetch(word_ + byte_);
      prefetch(word_ + byte_ + kCacheLine);
      byte_ += 2 * kCacheLine;
      if (byte_ < bytes_in_word_) continue;
      byte_ = 0;
      word_ += word_stride_;
    }
  }

 private:
  uintptr_t word_, word_stride_, bytes_in_word_, byte_ = 0;
};

// What the one-token kernels fetch as they go. They call `for_pass` for each of a panel's two
// passes, and `for_word` for each word of a pass.
class StreamPrefetcher {
 public:
  // AVX-512 uses up a line so quickly that requests made in bursts would stall it. There, each
  // load asks for the line that lies a few panels further along, into the first-level cache.
  static constexpr bool kFollowsLoads = kLanes == 16;
  // All lines of a panel may fall in one set of that cache, which holds only those of one pass.
  // So each pass then gets its own sweep over the chunk.
  static constexpr int kSweeps = kFollowsLoads ? 2 : 1, kPassesInSweep = 2 / kSweeps;

  GIZQUANT_INLINE StreamPrefetcher(Prefetcher next_chunk, const FactorRuns& next_factors,
                                   const uint32_t* next_codes, int rows)
      : next_chunk_(next_chunk),
        next_factors_(next_factors),
        next_codes_(next_codes),
        rows_ahead_(std::min(rows, kMostRowsAhead)) {}

  GIZQUANT_INLINE void for_pass(const Panel& panel, int bits, int pass) {
    if constexpr (!kFollowsLoads) return next_chunk_.fetch(kPanelRows / 2, bits);
    if (pass == 0) next_factors_.fetch(panel.first_row, kPanelRows);
    const uint32_t* codes = panel.codes;
    int rows = rows_ahead_;
    if (panel.rows_left <= rows_ahead_) {  // Those rows belong to the next sweep.
      codes = pass == 0 ? panel.codes - panel.first_row : next_codes_;
      rows -= panel.rows_left;
      pass = 1 - pass;
    }
    narrow_planes_ = reinterpret_cast<uintptr_t>(codes) + 4 * rows;
    wide_planes_ = narrow_planes_ + 2 * pass * 16 * panel.word_stride;
  }

  // A pass reads two of each four slabs of the planes from 4 bits up, and all of the others.
  GIZQUANT_INLINE void for_word(const Panel& panel, int bits, int word) const {
    if constexpr (!kFollowsLoads) return;
    GIZQUANT_UNROLL
    for (int slab = 0; slab < bits; ++slab) {
      const bool wide = slab < bits / 4 * 4;
      if (wide && slab % 4 >= 2) continue;
      const uintptr_t address =
          (wide ? wide_planes_ : narrow_planes_) + 4 * (4 * slab + word) * panel.word_stride;
      __builtin_prefetch(reinterpret_cast<const void*>(address));
      __builtin_prefetch(reinterpret_cast<const void*>(address + kCacheLine));
    }
  }

 private:
  static constexpr int kMostRowsAhead = 128;

  Prefetcher next_chunk_;
  const FactorRuns& next_factors_;
  const uint32_t* next_codes_;
  int rows_ahead_;
  uintptr_t narrow_planes_ = 0, wide_planes_ = 0;
};
