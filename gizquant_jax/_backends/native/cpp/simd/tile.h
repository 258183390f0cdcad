// A product over a tile of rows.

struct Float32Step {
  static constexpr int kSteps = kBlock;
  static GIZQUANT_INLINE const float* inputs(const Activations& x) { return x.values; }
  static GIZQUANT_INLINE Floats add(Floats sums, Floats weights, Floats input) {
    return multiply_add(weights, input, sums);
  }
};

inline void multiply_panel(const Kernels& kernels, const DecodeKernels& decode, Route route,
                           const Panel& panel) {
  const bool grid = panel.multipliers.values != nullptr;
  FloatPanel values;
  if (route == Route::kBytes) {
    BytePanel quads;
    if (grid) {
      decode.expand_floats(panel, values);
      pack_grid(panel, values, quads);
    } else {
      decode.expand_bytes(panel, quads);
    }
    return kernels.multiply_bytes(panel, quads);
  }
  decode.expand_floats(panel, values);
  if (grid) {
    apply_factors<true>(panel, values);
  } else if (panel.scaling == Scaling::kSeparate) {
    apply_factors<false>(panel, values);
  }
  if (route == Route::kBFloat16) return kernels.multiply_bfloat16(panel, values);
  for_all_tokens<FloatMicrokernel<Float32Step>, kFloatTokens>(panel, values);
}

inline Activations block_of(const Product& product, int64_t block) {
  Activations x = product.x;
  const int64_t place = block * x.tokens;
  if (x.values) x.values += place * kBlock;
  if (x.words) x.words += place * words_in_block(product.route);
  if (x.scales) x.scales += place;
  if (x.integer_sums)
    x.integer_sums += place * integer_sums_in_block(product.route, product.weight);
  if (x.sums) x.sums += place * product.weight.offset_array().segments();
  return x;
}

template <Tables kKind = kTables>
void multiply_tile(const Kernels& kernels, const Product& product, int64_t first_row, int64_t rows,
                   const Scratch& scratch) {
  const Weight& weight = product.weight;
  const Route route = product.route;
  const int64_t tokens = product.x.tokens;
  const DecodeKernels decode = choose_decoder(weight, route);
  std::fill_n(scratch.sums, round_up(rows, kPanelRows) * tokens, 0.0f);

  SpreadInputs inputs;
  [[maybe_unused]] GridStream<kKind> grid;
  // With bursts of prefetches, the route that waits most for memory is quicker in short chunks.
  const bool short_chunks = route == Route::kStreamedBytes && !StreamPrefetcher::kFollowsLoads;
  const TileChunks chunks(weight, first_row, rows, short_chunks ? kChunkRows / 2 : kChunkRows);
  const bool all_rows = rows == weight.rows;
  FactorRuns(weight, chunks.first()).fetch(0, chunks.first().rows);
  if (all_rows) Prefetcher(weight, 0, 0).fetch(static_cast<int>(rows), weight.levels.bits);
  for (Chunk chunk = chunks.first(); chunk.rows; chunk = chunks.after(chunk)) {
    const Chunk next = chunks.after(chunk);
    Prefetcher ahead =
        all_rows ? Prefetcher(weight, chunk.block + 1, chunk.first_row) : Prefetcher(weight, next);
    read_factors(weight, chunk, scratch);
    const FactorRuns next_factors(weight, next);
    if (!is_streamed(route) || !StreamPrefetcher::kFollowsLoads) next_factors.fetch(0, next.rows);
    const StreamPrefetcher streaming(ahead, next_factors, codes_of(weight, next), chunk.rows);
    const Panel first_panel{codes_of(weight, chunk),
                            weight.rows,
                            0,
                            chunk.rows,
                            &weight.levels,
                            scaling_of(weight),
                            scratch.scales,
                            scratch.offsets,
                            scratch.multipliers,
                            block_of(product, chunk.block),
                            scratch.sums + (chunk.first_row - first_row) * tokens};
    const bool new_block = chunk.first_row == first_row;
    if (StreamPrefetcher::kFollowsLoads && is_streamed(route) && new_block) {
      touch_pages(weight, chunk.block + 1, first_row, rows);
    }
    if (route == Route::kStreamedGrid) {
      if constexpr (kKind == Tables::kShuffled) {
        if (new_block && chunk.block == 0) grid.make_tables(weight.levels);
        if (new_block) grid.start_block(first_panel.x);
        grid.run(weight, chunk, first_panel, ahead);
      }
    } else if (is_streamed(route)) {
      if (new_block) decode.spread(weight.levels, first_panel.x, inputs);
      if (route == Route::kStreamedBytes) {
        kernels.stream_bytes(first_panel, &streaming, inputs);
      } else {
        decode.stream(first_panel, streaming, inputs);
      }
    } else {
      for (Panel panel = first_panel; panel.rows_left > 0; advance(panel)) {
        ahead.fetch(kPanelRows, weight.levels.bits);
        multiply_panel(kernels, decode, route, panel);
      }
    }
    if (product.x.sums) add_offsets(first_panel);
  }

  for (int64_t token = 0; token < tokens; ++token) {
    float* y = product.y + token * weight.rows + first_row;
    for (int64_t row = 0; row < rows; row += kLanes) {
      int64_t place = (row / kPanelRows * tokens + token) * kPanelRows + row % kPanelRows;
      Floats result = load<Floats>(scratch.sums + place) * product.gain;
      if (weight.row_scales) result *= load<Floats>(weight.row_scales + first_row + row);
      store(y + row, result);
    }
  }
}
