// Walking over a tile: block by block, and within a block in chunks of rows.

// At most `kChunkRows` rows of one block. The chunk after a tile's last has no rows.
struct Chunk {
  int64_t block, first_row;
  int rows;
};

class TileChunks {
 public:
  // The chunks are evened out, so that the work on each can hide the fetching of the next.
  GIZQUANT_INLINE TileChunks(const Tile& tile, int most_rows)
      : tile_(tile),
        end_row_(tile.first_row + tile.rows),
        step_(round_up(ceil_div(tile.rows, ceil_div(tile.rows, most_rows)), kTileMultiple)) {}

  GIZQUANT_INLINE Chunk first() const { return at(tile_.first_block, tile_.first_row); }

  GIZQUANT_INLINE Chunk after(const Chunk& chunk) const {
    if (chunk.first_row + step_ < end_row_) return at(chunk.block, chunk.first_row + step_);
    if (chunk.block + 1 < tile_.end_block) return at(chunk.block + 1, tile_.first_row);
    return {chunk.block, tile_.first_row, 0};
  }

 private:
  GIZQUANT_INLINE Chunk at(int64_t block, int64_t row) const {
    return {block, row, static_cast<int>(std::min(step_, end_row_ - row))};
  }

  const Tile& tile_;
  int64_t end_row_, step_;
};

GIZQUANT_INLINE const uint32_t* codes_of(const Weight& weight, const Chunk& chunk) {
  return weight.codes + chunk.block * 4 * weight.levels.bits * weight.rows + chunk.first_row;
}

GIZQUANT_INLINE const char* values_of(const Weight& weight, const ScaleArray& scale_array,
                                      int64_t group, const Chunk& chunk) {
  if (scale_array.packed) group /= 2;
  return scale_array.data + (group * weight.rows + chunk.first_row) * size_of(scale_array.dtype);
}

// Moves on to the next rows of a chunk. With several tokens, `sums` follows only whole panels.
GIZQUANT_INLINE void advance(Panel& panel, int rows = kPanelRows) {
  panel.rows_left -= rows;
  panel.first_row += rows;
  panel.codes += rows;
  panel.sums += rows * panel.x.tokens;
}
