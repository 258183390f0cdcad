// The product for one tile.

struct Float32Step {
  static constexpr int kSteps = kBlock;
  static GIZQUANT_INLINE const float* inputs(const Activations& x) { return x.values; }
  static GIZQUANT_INLINE Floats add(Floats sums, Floats weights, Floats input) {
    return multiply_add(weights, input, sums);
  }
};

// The GEMM of one panel.
inline void multiply_panel(const Kernels& kernels, const DecodeKernels& decode, Route route,
                           const Panel& panel) {
  const bool has_multipliers = panel.multipliers.values != nullptr;
  FloatPanel values;
  if (route == Route::kGemmInt8) {
    Int8Panel quads;
    if (has_multipliers) {
      decode.decode_to_floats(panel, values);
      multiply_to_int8(panel, values, quads);
    } else {
      decode.decode_to_int8(panel, quads);
    }
    return kernels.gemm_int8(panel, quads);
  }
  decode.decode_to_floats(panel, values);
  if (has_multipliers) {
    apply_factors<true>(panel, values);
  } else if (panel.scaling == Scaling::kSeparate) {
    apply_factors<false>(panel, values);
  }
  if (route == Route::kGemmBFloat16) return kernels.gemm_bfloat16(panel, values);
  for_all_tokens<FloatMicrokernel<Float32Step>, kFloatTokens>(panel, values);
}

inline Activations block_of(const Product& product, int64_t block) {
  Activations x = product.x;
  const int64_t place = block * x.tokens;
  if (x.values) x.values += place * kBlock;
  if (x.words) x.words += place * words_in_block(product.route);
  if (x.scales) x.scales += place * scales_in_block(product.route, product.weight);
  if (x.integer_sums)
    x.integer_sums += place * integer_sums_in_block(product.route, product.weight);
  if (x.sums) x.sums += place * product.weight.offset_array().segments();
  return x;
}

// The first panel of a chunk, whose factors are in the scratch.
GIZQUANT_INLINE Panel first_panel_of(const Product& product, const Tile& tile, const Chunk& chunk,
                                     const Scratch& scratch) {
  const Weight& weight = product.weight;
  return {codes_of(weight, chunk),
          weight.rows,
          0,
          chunk.rows,
          &weight.levels,
          scaling_of(weight),
          scratch.scales,
          scratch.offsets,
          scratch.multipliers,
          block_of(product, chunk.block),
          scratch.sums + (chunk.first_row - tile.first_row) * product.x.tokens};
}

// What an INT8 GEMV is given of a chunk, and of the next one, which it fetches as it goes.
struct Sweeps {
  const Weight& weight;
  Chunk chunk;
  Panel panel;
  const uint32_t* next_codes;
  FactorPrefetcher next_factors;
};

// Adds the tile to the scratch's sums, by one of the INT8 GEMVs.
inline void add_by_sweeps(const Kernels& kernels, const Product& product, const Tile& tile,
                          const Scratch& scratch) {
  const Weight& weight = product.weight;
  const auto gemv =
      product.route == Route::kGemvInt8 ? kernels.gemv_int8 : kernels.gemv_grouped_int8;
  const bool converts_factors = !gemv_reads_subs(weight);
  const TileChunks chunks(tile, kChunkRows);
  const Chunk first = chunks.first();
  FactorPrefetcher(weight, first).fetch(0, first.rows);
  for (int row = 0; row < std::min(first.rows, kRowsAheadOfSweep); row += kRowsInLine) {
    prefetch_slabs(codes_of(weight, first) + row, 4 * weight.rows, weight.levels.bits);
  }
  for (Chunk chunk = first; chunk.rows; chunk = chunks.after(chunk)) {
    if (converts_factors) read_factors(weight, chunk, scratch);
    const Chunk next = chunks.after(chunk);
    const Sweeps sweeps{weight, chunk, first_panel_of(product, tile, chunk, scratch),
                        codes_of(weight, next), FactorPrefetcher(weight, next)};
    gemv(&sweeps);
    if (converts_factors && product.x.sums) add_offsets(sweeps.panel);
  }
}

// The same by any other route.
template <Tables kKind = kTables>
void add_by_panels(const Kernels& kernels, const Product& product, const Tile& tile,
                   const Scratch& scratch) {
  const Weight& weight = product.weight;
  const Route route = product.route;
  DecodeKernels decode;
  choose_decoder(weight, route, decode);

  BroadcastInputs inputs;
  [[maybe_unused]] W4Gemv<kKind> w4;
  if constexpr (kKind == Tables::kShuffled) {
    if (route == Route::kGemvW4) w4.make_tables(weight.levels);
  }
  alignas(kCacheLine) uint32_t widened_codes[kQuads * kWidenedStride];
  const TileChunks chunks(tile, kShortChunkRows);
  const bool follows_loads = route == Route::kGemvFloat32 && GemvPrefetcher::kFollowsLoads;
  const bool all_rows = tile.rows == weight.rows;
  FactorPrefetcher(weight, chunks.first()).fetch(0, chunks.first().rows);
  if (all_rows && !follows_loads) {
    Prefetcher(weight, tile.first_block, 0).fetch(static_cast<int>(tile.rows), weight.levels.bits);
  }
  for (Chunk chunk = chunks.first(); chunk.rows; chunk = chunks.after(chunk)) {
    const Chunk next = chunks.after(chunk);
    Prefetcher ahead =
        all_rows ? Prefetcher(weight, chunk.block + 1, chunk.first_row) : Prefetcher(weight, next);
    read_factors(weight, chunk, scratch);
    const FactorPrefetcher next_factors(weight, next);
    if (!follows_loads) next_factors.fetch(0, next.rows);
    Panel first_panel = first_panel_of(product, tile, chunk, scratch);
    if (decode.widen_codes) {
      // This prefetcher would follow the loads of the widened codes, and not of the weight's.
      if (follows_loads) ahead.fetch(chunk.rows, weight.levels.bits);
      decode.widen_codes(first_panel, widened_codes);
      first_panel.codes = widened_codes;
      first_panel.word_stride = kWidenedStride;
    }
    const bool new_block = chunk.first_row == tile.first_row;
    if (follows_loads && new_block) touch_pages(weight, chunk.block + 1, tile.first_row, tile.rows);
    if (route == Route::kGemvW4) {
      if constexpr (kKind == Tables::kShuffled) {
        if (new_block) w4.start_block(first_panel.x);
        w4.run(weight, chunk, first_panel, ahead);
      }
    } else if (route == Route::kGemvFloat32) {
      if (new_block) decode.broadcast(weight.levels, first_panel.x, inputs);
      const GemvPrefetcher gemv_ahead(ahead, next_factors, codes_of(weight, next), chunk.rows);
      decode.gemv_float32(first_panel, gemv_ahead, inputs);
    } else {
      for (Panel panel = first_panel; panel.rows_left > 0; advance(panel)) {
        ahead.fetch(kPanelRows, weight.levels.bits);
        multiply_panel(kernels, decode, route, panel);
      }
    }
    if (product.x.sums) add_offsets(first_panel);
  }
}

inline void multiply_tile(const Kernels& kernels, const Product& product, const Tile& tile,
                          const Scratch& scratch) {
  const Weight& weight = product.weight;
  const int64_t tokens = product.x.tokens, rows = tile.rows;
  std::fill_n(scratch.sums, round_up(rows, kPanelRows) * tokens, 0.0f);
  if (is_gemv(product.route) && is_int8(product.route)) {
    add_by_sweeps(kernels, product, tile, scratch);
  } else {
    add_by_panels(kernels, product, tile, scratch);
  }

  const float* row_scales = weight.row_scales ? weight.row_scales + tile.first_row : nullptr;
  const float gain = weight.levels.gain;
  for (int64_t token = 0; token < tokens; ++token) {
    float* y = tile.y + token * weight.rows + tile.first_row;
    const float restoring_factor = product.x.restoring_factors[token];
    for (int64_t row = 0; row < rows; row += kLanes) {
      int64_t place = (row / kPanelRows * tokens + token) * kPanelRows + row % kPanelRows;
      Floats result = load<Floats>(scratch.sums + place) * gain;
      if (row_scales) result *= load<Floats>(row_scales + row);
      store(y + row, result * restoring_factor);
    }
  }
}
