// Attention for one task, with a running softmax as in FlashAttention. One page at a time is
// decoded into the first-level cache. For the scores a lane is a token, and for the sums a channel.

// `exp` of numbers that are not positive. It is 0 below -87, and NaN stays NaN.
GIZQUANT_INLINE Floats exp_of_negative(Floats values) {
  constexpr float kLowest = -87, kLog2E = 1.44269504f;
  // ln 2, in two parts of which the first has so few bits that its multiples are exact.
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  const Floats shifted = multiply_add(values, splat(kLog2E), splat(kRoundingShift));
  const Floats whole = shifted - kRoundingShift;
  Floats rest = multiply_add(whole, splat(-kLn2High), values);
  rest = multiply_add(whole, splat(-kLn2Low), rest);
  Floats series = splat(1.0f / 720);
  GIZQUANT_UNROLL
  for (float coefficient : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = multiply_add(series, rest, splat(coefficient));
  }
  const Floats power_of_two = as<Floats>((as<Words>(shifted) + 127) << 23);
  return values < kLowest ? Floats{} : series * power_of_two;
}

GIZQUANT_INLINE Floats hyperbolic_tangent(Floats values) {
  const Floats decay = exp_of_negative(-2 * magnitude(values)), square = values * values;
  const Floats far =
      as<Floats>(as<Words>((1 - decay) / (1 + decay)) | (as<Words>(values) & kSignBit));
  // Near 0 that difference cancels, and Taylor's series is better.
  const Floats near =
      values * (1 + square * (-1.0f / 3 + square * (2.0f / 15 - square * (17.0f / 315))));
  return square < 0.04f ? near : far;
}

class Attender {
 public:
  GIZQUANT_INLINE Attender(const AttentionTask& task, float* scratch)
      : task_(task),
        cache_(*task.cache),
        key_size_(cache_.key_size),
        value_size_(cache_.value_size),
        scores_(scratch),
        queries_(scores_ + kMostAttentionRows * kPageTokens),
        decoded_(queries_ + kMostAttentionRows * key_size_) {}

  void run() {
    std::fill_n(task_.peaks, task_.rows, -FLT_MAX);
    std::fill_n(task_.totals, task_.rows, 0.0f);
    std::fill_n(task_.sums, task_.rows * value_size_, 0.0f);
    const int32_t length = static_cast<int32_t>(cache_.length(task_.head / cache_.heads()));
    if (!cache_.is_packed()) use_plain_queries();
    for (int64_t page = task_.first_page; page < task_.end_page; ++page) {
      add_page(page, length - kPageTokens);
    }
    if (cache_.is_packed() && task_.first_page < task_.end_page) unrotate_sums();
    if (!task_.has_exact_tokens) return;
    use_plain_queries();
    if (task_.positions[task_.rows - 1] >= length - kPageTokens) add_ring(length);
    if (length > kPageTokens) add_first_tokens(length - kPageTokens);
  }

 private:
  static constexpr int32_t kUnseen = INT32_MAX;  // The position of a column that is not to count.
  static constexpr int kFewestColumns = 16;

  static GIZQUANT_INLINE Floats load_bfloat16(const uint16_t* from) {
    return low_bfloat16(load_widened(from));
  }

  static GIZQUANT_INLINE Floats q4_levels(Words codes) {
    const Floats distance = to_floats(as<Ints>(codes)) - kMiddleCode;
    return distance * multiply_add(distance * distance, splat(kCubicTerm), splat(kLinearTerm));
  }

  // `count` elements as floats, which stay valid until the next call.
  const float* decode(const char* from, CacheFormat format, int64_t count) const {
    if (format == CacheFormat::kFloat32) return reinterpret_cast<const float*>(from);
    const uint8_t* bytes = reinterpret_cast<const uint8_t*>(from);
    float* const out = decoded_;
    // The next page is asked for while this one is decoded.
    const uintptr_t next =
        reinterpret_cast<uintptr_t>(from) + cache_.pages.width * size_of(cache_.pages.dtype);
    if (format == CacheFormat::kBFloat16) {
      for (int64_t index = 0; index < count; index += kLanes) {
        store(out + index, load_bfloat16(reinterpret_cast<const uint16_t*>(from) + index));
      }
      return out;
    }
    const int64_t length = format == CacheFormat::kQ8 ? count : count / 2;
    for (int64_t line = 0; line < length; line += kCacheLine) {
      prefetch(next + line);
      if (format == CacheFormat::kQ8) {
        GIZQUANT_UNROLL
        for (int byte = 0; byte < kCacheLine; byte += kLanes) {
          store(out + line + byte, to_floats(as<Ints>(load_widened(bytes + line + byte)) - 128));
        }
      } else {
        GIZQUANT_UNROLL
        for (int byte = 0; byte < kCacheLine; byte += kLanes) {
          const Words pairs = load_widened(bytes + line + byte);
          store(out + line + byte, q4_levels(pairs & 15));
          store(out + length + line + byte, q4_levels(pairs >> 4));
        }
      }
    }
    return out;
  }

  const float* decode_exact(int64_t start, int64_t count) const {
    const bool is_wide = cache_.exact.dtype == DType::kF32;
    return decode(cache_.exact_tokens(task_.head) + start * size_of(cache_.exact.dtype),
                  is_wide ? CacheFormat::kFloat32 : CacheFormat::kBFloat16, count);
  }

  void use_plain_queries() {
    for (int row = 0; row < task_.rows; ++row) {
      std::memcpy(queries_ + row * key_size_, task_.queries[row], sizeof(float) * key_size_);
      offsets_[row] = 0;
    }
    std::fill_n(key_scales_, kPageTokens, 1.0f);
    std::fill_n(value_scales_, kPageTokens, 1.0f);
  }

  // A key is `mean + spread * unrotated levels`, so a query meets the mean and the levels apart.
  void use_queries_for(const PageFactors& factors) {
    const int size = rotation_size(key_size_);
    const float* signs = cache_.signs.matrix<const float>(0);
    for (int row = 0; row < task_.rows; ++row) {
      float* rotated = queries_ + row * key_size_;
      Floats offset = {};
      for (int64_t channel = 0; channel < key_size_; channel += kLanes) {
        const Floats query = load<Floats>(task_.queries[row] + channel);
        offset = multiply_add(query, load_bfloat16(factors.key_means + channel), offset);
        store(rotated + channel, query * load_bfloat16(factors.key_spreads + channel) *
                                     load<Floats>(signs + (channel & (size - 1))));
      }
      offsets_[row] = sum_of_lanes(offset);
    }
    hadamard(queries_, task_.rows * key_size_, size);
    const float norm = 1 / std::sqrt(static_cast<float>(size));
    for (int token = 0; token < kPageTokens; token += kLanes) {
      store(key_scales_ + token, load_bfloat16(factors.key_scales + token) * norm);
      store(value_scales_ + token, load_bfloat16(factors.value_scales + token));
    }
  }

  void unrotate_sums() const {
    const int size = rotation_size(value_size_);
    const float* signs = cache_.signs.matrix<const float>(0);
    const float norm = 1 / std::sqrt(static_cast<float>(size));
    hadamard(task_.sums, task_.rows * value_size_, size);
    for (int64_t index = 0; index < task_.rows * value_size_; index += kLanes) {
      const Floats factors = load<Floats>(signs + (index & (size - 1))) * norm;
      store(task_.sums + index, load<Floats>(task_.sums + index) * factors);
    }
  }

  void add_page(int64_t page, int32_t ring_start) {
    for (int token = 0; token < kPageTokens; ++token) {
      const int32_t position = static_cast<int32_t>(page) * kPageTokens + token;
      positions_[token] = position >= kFirstTokens && position < ring_start ? position : kUnseen;
    }
    if (cache_.is_packed()) use_queries_for(cache_.page_factors(task_.head, page));
    const char *keys = cache_.page_keys(task_.head, page),
               *values = cache_.page_values(task_.head, page);
    weigh(decode(keys, cache_.format, kPageTokens * key_size_), kPageTokens);
    mix(decode(values, cache_.format, kPageTokens * value_size_), kPageTokens, kPageTokens);
  }

  void add_ring(int32_t length) {
    for (int slot = 0; slot < kPageTokens; ++slot) {
      positions_[slot] = slot < length ? length - 1 - (length - 1 - slot) % kPageTokens : kUnseen;
    }
    weigh(decode_exact(0, kPageTokens * key_size_), kPageTokens);
    const int tokens = std::min(length, kPageTokens);
    mix(decode_exact(cache_.ring_values(), tokens * value_size_), tokens, kPageTokens);
  }

  void add_first_tokens(int32_t ring_start) {
    for (int token = 0; token < kFewestColumns; ++token) {
      positions_[token] = token < std::min(kFirstTokens, ring_start) ? token : kUnseen;
    }
    const float* keys = decode_exact(cache_.first_keys(), kFirstTokens * key_size_);
    float* widened = decoded_ + kFirstTokens * key_size_;
    std::fill_n(widened, kFewestColumns * key_size_, 0.0f);
    for (int64_t channel = 0; channel < key_size_; ++channel) {
      std::memcpy(widened + channel * kFewestColumns, keys + channel * kFirstTokens,
                  sizeof(float) * kFirstTokens);
    }
    weigh(widened, kFewestColumns);
    mix(decode_exact(cache_.first_values(), kFirstTokens * value_size_), kFirstTokens,
        kFewestColumns);
  }

  // Leaves in `scores_` the weight of each column's levels, and rescales the sums to match.
  void weigh(const float* keys, int columns) {
    SmallGemm{queries_, key_size_, keys, scores_, key_size_, columns, true}.run(task_.rows);
    float peaks[kMostAttentionRows];
    for (int row = 0; row < task_.rows; ++row) peaks[row] = finish_scores(row, columns);
    for (int row = 0; row < task_.rows; ++row) {
      if (peaks[row] > task_.peaks[row]) raise_peak(row, peaks[row]);
      float* scores = scores_ + row * columns;
      const Floats peak = splat(task_.peaks[row]);
      Floats total = {};
      for (int column = 0; column < columns; column += kLanes) {
        const Floats weights = exp_of_negative(load<Floats>(scores + column) - peak);
        total += weights;
        store(scores + column, weights * load<Floats>(value_scales_ + column));
      }
      task_.totals[row] += sum_of_lanes(total);
    }
  }

  // Scales, caps and masks a row's scores, and returns the highest.
  GIZQUANT_INLINE float finish_scores(int row, int columns) const {
    float* scores = scores_ + row * columns;
    const uint32_t latest = task_.positions[row], window = task_.window;
    const Floats offset = splat(offsets_[row]);
    const float cap = task_.soft_cap;
    Floats peak = splat(-FLT_MAX);
    for (int column = 0; column < columns; column += kLanes) {
      Floats score = load<Floats>(scores + column);
      score = multiply_add(score, load<Floats>(key_scales_ + column), offset);
      if (cap) score = cap * hyperbolic_tangent(score / cap);
      // Without a sign, the distance of a later position is huge.
      score = latest - load<Words>(positions_ + column) < window ? score : splat(-INFINITY);
      peak = score > peak ? score : peak;
      store(scores + column, score);
    }
    return largest_lane(peak);
  }

  GIZQUANT_INLINE void raise_peak(int row, float peak) const {
    const Floats decay = exp_of_negative(splat(task_.peaks[row] - peak));
    task_.peaks[row] = peak;
    task_.totals[row] *= decay[0];
    float* sums = task_.sums + row * value_size_;
    for (int64_t channel = 0; channel < value_size_; channel += kLanes) {
      store(sums + channel, load<Floats>(sums + channel) * decay);
    }
  }

  void mix(const float* values, int tokens, int columns) const {
    SmallGemm{scores_, columns, values, task_.sums, tokens, value_size_, false}.run(task_.rows);
  }

  const AttentionTask& task_;
  const KVCache& cache_;
  const int64_t key_size_, value_size_;
  float *const scores_, *const queries_, *const decoded_;
  float offsets_[kMostAttentionRows], key_scales_[kPageTokens], value_scales_[kPageTokens];
  int32_t positions_[kPageTokens];
};

inline void attend(const AttentionTask& task, float* scratch) { Attender(task, scratch).run(); }
