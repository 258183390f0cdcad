// Walking over a tile of rows: block by block, and within a block in chunks of rows.

// At most `kChunkRows` rows of one block. Past the end of a tile, it has none.
struct Chunk {
  int64_t block, first_row;
  int rows;
};

class TileChunks {
 public:
  // Chunks are of one size, so that the work on each can hide the fetching of the next.
  GIZQUANT_INLINE TileChunks(const Weight& weight, int64_t first_row, int64_t rows, int most_rows)
      : first_row_(first_row),
        end_row_(first_row + rows),
        blocks_(weight.columns / kBlock),
        step_(round_up(ceil_div(rows, ceil_div(rows, most_rows)), kTileMultiple)) {}

  GIZQUANT_INLINE Chunk first() const { return at(0, first_row_); }

  GIZQUANT_INLINE Chunk after(const Chunk& chunk) const {
    if (chunk.first_row + step_ < end_row_) return at(chunk.block, chunk.first_row + step_);
    return chunk.block + 1 < blocks_ ? at(chunk.block + 1, first_row_) : Chunk{0, first_row_, 0};
  }

 private:
  GIZQUANT_INLINE Chunk at(int64_t block, int64_t row) const {
    return {block, row, static_cast<int>(std::min(step_, end_row_ - row))};
  }

  int64_t first_row_, end_row_, blocks_, step_;
};

GIZQUANT_INLINE const uint32_t* codes_of(const Weight& weight, const Chunk& chunk) {
  return weight.codes + chunk.block * 4 * weight.levels.bits * weight.rows + chunk.first_row;
}

GIZQUANT_INLINE const char* values_of(const Weight& weight, const Side& side, int64_t group,
                                      const Chunk& chunk) {
  return side.data + (group * weight.rows + chunk.first_row) * size_of(side.dtype);
}

// Into the second-level cache. The address need not be valid.
GIZQUANT_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

inline void prefetch_side(const Weight& weight, const Side& side, int64_t first_group,
                          int64_t groups, const Chunk& chunk) {
  const int64_t size = chunk.rows * size_of(side.dtype);
  for (int64_t group = first_group; group < first_group + groups; ++group) {
    uintptr_t start = reinterpret_cast<uintptr_t>(values_of(weight, side, group, chunk));
    for (int64_t byte = 0; byte < size; byte += kCacheLine) prefetch(start + byte);
  }
}

inline void prefetch_sides(const Weight& weight, const Chunk& chunk) {
  for (const Side* side : {&weight.scales, &weight.offset_side(), &weight.multipliers}) {
    if (!side->present()) continue;
    int64_t groups = std::max<int64_t>(kBlock / side->group_size, 1);
    prefetch_side(weight, *side, chunk.block * kBlock / side->group_size, groups, chunk);
  }
  if (weight.subs.present()) {
    int64_t words = weight.subs.groups / weight.scales.groups;
    int64_t superblock = chunk.block * kBlock / weight.scales.group_size;
    prefetch_side(weight, weight.subs, superblock * words, words, chunk);
  }
}

// Fetches the codes of a chunk bit by bit, in the order of their addresses. A panel reads one
// line from each of many distant places, which a CPU's own prefetcher follows badly.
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

// Moves on to the next rows of a chunk.
GIZQUANT_INLINE void advance(Panel& panel) {
  panel.rows_left -= kPanelRows;
  panel.first_row += kPanelRows;
  panel.codes += kPanelRows;
  panel.sums += kPanelRows * panel.x.tokens;
}
