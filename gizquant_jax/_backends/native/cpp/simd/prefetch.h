// Fetching a weight from memory before it is needed. A panel reads one line from each of many
// distant places, which a CPU's own prefetcher follows badly.

// Fetches a line into the second-level cache. The address need not be valid.
GIZQUANT_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

GIZQUANT_INLINE uintptr_t address_of(const void* data) { return reinterpret_cast<uintptr_t>(data); }

// Fetches one word of each of a panel's rows, into the first-level cache.
GIZQUANT_INLINE void prefetch_panel(uintptr_t address) {
  GIZQUANT_UNROLL
  for (int byte = 0; byte < 4 * kPanelRows; byte += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + byte));
  }
}

// Fetches one line of each slab, into the first-level cache.
GIZQUANT_INLINE void prefetch_slabs(const uint32_t* first, int64_t slab_stride, int slabs) {
  GIZQUANT_UNROLL
  for (int slab = 0; slab < slabs; ++slab) __builtin_prefetch(first + slab * slab_stride);
}

// Asks for one line from each page of a tile's block. A TLB miss can take longer than
// `GemvPrefetcher` looks ahead.
inline void touch_pages(const Weight& weight, int64_t block, int64_t first_row, int64_t rows) {
  const int words = 4 * weight.levels.bits;
  uintptr_t start =
      reinterpret_cast<uintptr_t>(weight.codes) + 4 * (block * words * weight.rows + first_row);
  for (int word = 0; word < words; ++word, start += 4 * weight.rows) {
    for (uintptr_t address = start; address < start + 4 * rows; address = (address | 4095) + 1)
      prefetch(address);
  }
}

// Fetches a chunk's factors, which are one stretch of memory for each group.
class FactorPrefetcher {
 public:
  GIZQUANT_INLINE FactorPrefetcher(const Weight& weight, const Chunk& chunk) {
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
    for (const Stretch* stretch = stretches_; stretch < stretches_ + count_; ++stretch) {
      const uintptr_t start = stretch->start + first_row * stretch->bytes_in_row;
      for (int byte = 0; byte < rows * stretch->bytes_in_row; byte += kCacheLine) {
        prefetch(start + byte);
      }
    }
  }

 private:
  struct Stretch {
    uintptr_t start;
    int bytes_in_row;
  };
  // Only tiny groups have more stretches, and their kernels wait for arithmetic and not for memory.
  static constexpr int kMostStretches = 24;

  GIZQUANT_INLINE void add(const Weight& weight, const ScaleArray& scale_array, int64_t first_group,
                           int64_t groups, const Chunk& chunk) {
    for (int64_t group = 0; group < groups && count_ < kMostStretches; ++group) {
      const char* values = values_of(weight, scale_array, first_group + group, chunk);
      stretches_[count_++] = {reinterpret_cast<uintptr_t>(values),
                              static_cast<int>(size_of(scale_array.dtype))};
    }
  }

  Stretch stretches_[kMostStretches];
  int count_ = 0;
};

// The rows whose codes fill a line of one word.
constexpr int kRowsInLine = kCacheLine / sizeof(uint32_t);
// How far an INT8 GEMV fetches ahead of its loads.
constexpr int kRowsAheadOfSweep = 128;

// Fetches the codes of a chunk a few lines at a time, in the order of their addresses.
class Prefetcher {
 public:
  GIZQUANT_INLINE Prefetcher(const Weight& weight, const Chunk& chunk)
      : word_(reinterpret_cast<uintptr_t>(codes_of(weight, chunk))),
        word_stride_(4 * weight.rows),
        bytes_in_word_(4 * chunk.rows) {}

  // If a tile has all the rows, its codes are one stretch of memory, which is faster still to fetch
  // from start to end. This starts as far into the block's codes as `first_row` is into the rows.
  GIZQUANT_INLINE Prefetcher(const Weight& weight, int64_t block, int64_t first_row)
      : word_(reinterpret_cast<uintptr_t>(weight.codes) +
              16 * weight.levels.bits * (block * weight.rows + first_row)),
        word_stride_(0),
        bytes_in_word_(UINTPTR_MAX) {}

  // Fetches as many further lines as the codes of `rows` rows fill.
  GIZQUANT_INLINE void fetch(int rows, int bits) {
    for (int lines = (rows * bits + 3) / 4; lines > 0; lines -= 2) {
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

// What a float GEMV fetches as it goes. It calls `for_pass` for each of a panel's two
// passes, and `for_word` for each word of a pass.
class GemvPrefetcher {
 public:
  // AVX-512 uses up a line so quickly that requests made in bursts would stall it. There, each
  // load asks for the line that lies a few panels further along, into the first-level cache.
  static constexpr bool kFollowsLoads = kLanes >= 8;
  // All lines of a panel may fall in one set of that cache, which holds only those of one pass.
  // So each pass then gets its own *sweep*: a loop over all rows of the chunk.
  static constexpr int kSweeps = kFollowsLoads ? 2 : 1, kPassesInSweep = 2 / kSweeps;

  GIZQUANT_INLINE GemvPrefetcher(Prefetcher next_chunk, const FactorPrefetcher& next_factors,
                                 const uint32_t* next_codes, int rows)
      : next_chunk_(next_chunk),
        next_factors_(next_factors),
        next_codes_(next_codes),
        rows_ahead_(std::min(rows, kMostRowsAhead)) {}

  GIZQUANT_INLINE void for_pass(const Panel& panel, int panel_rows, int bits, int pass) {
    if constexpr (!kFollowsLoads) return next_chunk_.fetch(panel_rows / 2, bits);
    if (pass == 0) next_factors_.fetch(panel.first_row, panel_rows);
    const uint32_t* codes = panel.codes;
    int rows = rows_ahead_;
    if (panel.rows_left <= rows_ahead_) {  // The rows ahead belong to the next sweep.
      codes = pass == 0 ? panel.codes - panel.first_row : next_codes_;
      rows -= panel.rows_left;
      pass = 1 - pass;
    }
    narrow_planes_ = reinterpret_cast<uintptr_t>(codes) + 4 * rows;
    wide_planes_ = narrow_planes_ + 2 * pass * 16 * panel.word_stride;
  }

  // A pass reads two of each four slabs of a plane of 4 bits or more, and all of a narrower one.
  GIZQUANT_INLINE void for_word(const Panel& panel, int bits, int word) const {
    if constexpr (!kFollowsLoads) return;
    GIZQUANT_UNROLL
    for (int slab = 0; slab < bits; ++slab) {
      const bool wide = slab < bits / 4 * 4;
      if (wide && slab % 4 >= 2) continue;
      const uintptr_t address =
          (wide ? wide_planes_ : narrow_planes_) + 4 * (4 * slab + word) * panel.word_stride;
      prefetch_panel(address);
    }
  }

 private:
  static constexpr int kMostRowsAhead = 128;

  Prefetcher next_chunk_;
  const FactorPrefetcher& next_factors_;
  const uint32_t* next_codes_;
  int rows_ahead_;
  uintptr_t narrow_planes_ = 0, wide_planes_ = 0;
};
