// A KV cache. `_attention/pages.py` describes its arrays, and how a page is packed.
#pragma once

#include <cstdint>

#include "call.h"

namespace gizquant {

// Tokens in a page, and in the ring of the latest ones.
constexpr int kPageTokens = 64;
// The tokens at the start of a sequence that are kept exact.
constexpr int kFirstTokens = 4;
// Heads are padded to a multiple of this.
constexpr int kChannelMultiple = 16;

enum class CacheFormat { kQ4, kQ8, kBFloat16, kFloat32 };

// The level of a q4 code is an odd cubic of its distance from the middle code.
constexpr float kMiddleCode = 7.5f, kLinearTerm = 0.25f, kCubicTerm = 0.00195f;

// The bfloat16 factors of one packed page.
struct PageFactors {
  uint16_t *key_scales, *value_scales;  // [tokens]
  uint16_t *key_means, *key_spreads;    // [channels]
};

// The arguments that describe a cache.
struct KVCache {
  const Call& call;

  CacheFormat format = call.choice<CacheFormat>("format", {"q4", "q8", "bfloat16", "float32"});
  int64_t key_size = call.number("key_size"), value_size = call.number("value_size");
  int64_t capacity = call.number("capacity");
  Matrices pages = call.array("pages");  // [all heads, pages, keys and then values]
  Matrices factors =
      call.array("factors");             // [all heads, pages, `PageFactors`], in a packed format.
  Matrices exact = call.array("exact");  // [sequences, heads, the four arrays below]
  // int32 [sequences, 1, 2]: each one's length, and the padding after its last tokens.
  Matrices counts = call.array("counts");
  Matrices signs = call.array("signs");  // float32 [1, 1, 128], of the rotations.

  // Throws unless the arguments fit together.
  void check() const;

  bool is_packed() const { return format <= CacheFormat::kQ8; }
  int64_t sequences() const { return counts.count; }
  int64_t heads() const { return pages.count / counts.count; }
  int64_t length(int64_t sequence) const { return counts.matrix<const int32_t>(sequence)[0]; }
  int64_t padding(int64_t sequence) const { return counts.matrix<const int32_t>(sequence)[1]; }

  // Where the arrays of exact tokens start, in elements. The ring's keys come first. Keys are
  // always [channels, tokens], and values [tokens, channels].
  int64_t ring_values() const { return kPageTokens * key_size; }
  int64_t first_keys() const { return kPageTokens * (key_size + value_size); }
  int64_t first_values() const { return first_keys() + kFirstTokens * key_size; }

  char* exact_tokens(int64_t head) const {
    return exact.matrix(0) + head * exact.width * size_of(exact.dtype);
  }
  char* page_keys(int64_t head, int64_t page) const {
    return pages.matrix(head) + page * pages.width * size_of(pages.dtype);
  }
  char* page_values(int64_t head, int64_t page) const {
    const int64_t bytes = pages.width * size_of(pages.dtype);
    return page_keys(head, page) + bytes / (key_size + value_size) * key_size;
  }
  PageFactors page_factors(int64_t head, int64_t page) const {
    uint16_t* scales = factors.matrix<uint16_t>(head) + page * factors.width;
    uint16_t* means = scales + 2 * kPageTokens;
    return {scales, scales + kPageTokens, means, means + key_size};
  }
};

// How many channels are rotated together: the largest power of 2, up to 128, that divides them.
inline int rotation_size(int64_t channels) {
  return static_cast<int>(channels % kBlock ? channels & -channels : kBlock);
}

// Some queries of one head, against some of its pages. A *row* is one token's query for one of the
// heads that share these keys.
struct AttentionTask {
  const KVCache* cache;
  int64_t head;  // Counted through all sequences.
  int64_t first_page, end_page;
  bool has_exact_tokens;  // Whether it also takes the ring and the first tokens.
  int rows;
  const float* const* queries;  // For each row, [key size].
  const int32_t* positions;     // Of each row. They do not fall.
  int32_t window;               // A query sees this many positions, up to its own.
  float soft_cap;               // 0 for none.
  // The results, before they are normalized: each row's highest score, the sum of the exponentials
  // of its scores less that, and the values [rows, value size] as weighted by those.
  float *peaks, *totals, *sums;
};

constexpr int kMostAttentionRows = 48;

// The floats that a task works in: a page's keys or values, and each row's query and scores.
inline int64_t attention_scratch(const KVCache& cache) {
  const int64_t widest = cache.key_size > cache.value_size ? cache.key_size : cache.value_size;
  return kPageTokens * widest + kMostAttentionRows * (cache.key_size + kPageTokens);
}

}  // namespace gizquant
