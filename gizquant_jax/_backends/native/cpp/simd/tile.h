// The product for a tile: the rows that one thread takes at a time.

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

template <Tables kKind = kTables>
void multiply_tile(const Kernels& kernels, const Product& product, int64_t first_row, int64_t rows,
                   const Scratch& scratch) {
  const Weight& weight = product.weight;
  const Route route = product.route;
  const int64_t tokens = product.x.tokens;
  DecodeKernels decode;
  choose_decoder(weight, route, decode);
  std::fill_n(scratch.sums, round_up(rows, kPanelRows) * tokens, 0.0f);

  BroadcastInputs inputs;
  [[maybe_unused]] W4Gemv<kKind> w4;
  alignas(kCacheLine) uint32_t widened_codes[kQuads * kWidenedStride];
  const bool is_int8_gemv = route == Route::kGemvInt8;
  const TileChunks chunks(weight, first_row, rows, is_int8_gemv ? kChunkRows : kShortChunkRows);
  const bool follows_loads =
      is_int8_gemv || (is_gemv(route) && GemvPrefetcher::kFollowsLoads && route != Route::kGemvW4);
  const bool all_rows = rows == weight.rows;
  FactorPrefetcher(weight, chunks.first()).fetch(0, chunks.first().rows);
  if (all_rows && !follows_loads)
    Prefetcher(weight, 0, 0).fetch(static_cast<int>(rows), weight.levels.bits);
  for (Chunk chunk = chunks.first(); chunk.rows; chunk = chunks.after(chunk)) {
    const Chunk next = chunks.after(chunk);
    Prefetcher ahead =
        all_rows ? Prefetcher(weight, chunk.block + 1, chunk.first_row) : Prefetcher(weight, next);
    read_factors(weight, chunk, scratch);
    const FactorPrefetcher next_factors(weight, next);
    if (!follows_loads || is_int8_gemv) next_factors.fetch(0, next.rows);
    const GemvPrefetcher gemv_ahead(ahead, next_factors, codes_of(weight, next), chunk.rows);
    Panel first_panel{codes_of(weight, chunk),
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
    if (decode.widen_codes) {
      // This prefetcher would follow the loads of the widened codes, and not of the weight's.
      if (follows_loads) ahead.fetch(chunk.rows, weight.levels.bits);
      decode.widen_codes(first_panel, widened_codes);
      first_panel.codes = widened_codes;
      first_panel.word_stride = kWidenedStride;
    }
    const bool new_block = chunk.first_row == first_row;
    if (follows_loads && new_block && !is_int8_gemv) {
      touch_pages(weight, chunk.block + 1, first_row, rows);
    }
    if (route == Route::kGemvW4) {
      if constexpr (kKind == Tables::kShuffled) {
        if (new_block && chunk.block == 0) w4.make_tables(weight.levels);
        if (new_block) w4.start_block(first_panel.x);
        w4.run(weight, chunk, first_panel, ahead);
      }
    } else if (is_gemv(route)) {
      if (new_block) decode.broadcast(weight.levels, first_panel.x, inputs);
      if (route == Route::kGemvInt8) {
        kernels.gemv_int8(first_panel, codes_of(weight, next), inputs);
      } else if (route == Route::kGemvGroupedInt8) {
        kernels.gemv_grouped_int8(first_panel, &gemv_ahead, inputs);
      } else {
        decode.gemv_float32(first_panel, gemv_ahead, inputs);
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
      Floats result = load<Floats>(scratch.sums + place) * weight.levels.gain;
      if (weight.row_scales) result *= load<Floats>(weight.row_scales + first_row + row);
      store(y + row, result * product.x.restoring_factors[token]);
    }
  }
}
