// Appending tokens to a KV cache in place.

#include "kv_cache.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <vector>

#include "aligned.h"
#include "parallel.h"
#include "scalars.h"

namespace gizquant {
namespace {

constexpr int64_t kLargestHead = 1 << 16;

// One channel of each token of a page. Packing is arithmetic on such rows, which vectorizes.
using Channel = float[kPageTokens];

float q4_level(float code) {
  const float distance = code - kMiddleCode;
  return distance * (kLinearTerm + kCubicTerm * distance * distance);
}

float inverse_or_zero(float value) { return value == 0 ? 0 : 1 / value; }

float mean_of(const Channel& values) {
  float sums[8] = {};
  for (int token = 0; token < kPageTokens; token += 8) {
    for (int lane = 0; lane < 8; ++lane) sums[lane] += values[token + lane];
  }
  return (sums[0] + sums[1] + sums[2] + sums[3] + sums[4] + sums[5] + sums[6] + sums[7]) /
         kPageTokens;
}

// Gives a channel of keys a mean of 0 and a root mean square of 1.
void standardize(Channel& keys, uint16_t& stored_mean, uint16_t& stored_spread) {
  stored_mean = bfloat16_bits(mean_of(keys));
  const float mean = from_bfloat16(stored_mean);
  Channel squares;
  for (int token = 0; token < kPageTokens; ++token) {
    keys[token] -= mean;
    squares[token] = keys[token] * keys[token];
  }
  stored_spread = bfloat16_bits(std::sqrt(mean_of(squares)));
  const float inverse = inverse_or_zero(from_bfloat16(stored_spread));
  for (float& key : keys) key *= inverse;
}

void rotate(Channel* page, int64_t channels, const float* signs) {
  const int size = rotation_size(channels);
  const float norm = 1 / std::sqrt(static_cast<float>(size));
  for (int64_t channel = 0; channel < channels; ++channel) {
    const float factor = signs[channel % size] * norm;
    for (float& value : page[channel]) value *= factor;
  }
  for (int stride = 1; stride < size; stride *= 2) {
    for (int64_t channel = 0; channel < channels; ++channel) {
      if (channel & stride) continue;
      float* __restrict low = page[channel], * __restrict high = page[channel + stride];
      for (int token = 0; token < kPageTokens; ++token) {
        const float sum = low[token] + high[token];
        high[token] = low[token] - high[token];
        low[token] = sum;
      }
    }
  }
}

// The next two replace each value by its code, and write each token's scale. A token that is not
// finite gets such a scale too.

void round_to_q8(Channel* page, int64_t channels, uint16_t* scales) {
  Channel peaks = {}, zeros = {};
  for (int64_t channel = 0; channel < channels; ++channel) {
    for (int token = 0; token < kPageTokens; ++token) {
      peaks[token] = std::max(peaks[token], std::abs(page[channel][token]));
      zeros[token] += 0 * page[channel][token];
    }
  }
  Channel inverses;
  for (int token = 0; token < kPageTokens; ++token) {
    scales[token] = bfloat16_bits(peaks[token] / 127 + zeros[token]);
    inverses[token] = inverse_or_zero(from_bfloat16(scales[token]));
  }
  for (int64_t channel = 0; channel < channels; ++channel) {
    for (int token = 0; token < kPageTokens; ++token) {
      const float steps = page[channel][token] * inverses[token];
      page[channel][token] = nearest_whole(std::min(127.0f, std::max(-127.0f, steps))) + 128;
    }
  }
}

void round_to_q4(Channel* page, int64_t channels, uint16_t* scales) {
  Channel energies = {}, inverses, level_energies = {};
  for (int64_t channel = 0; channel < channels; ++channel) {
    for (int token = 0; token < kPageTokens; ++token) {
      energies[token] += page[channel][token] * page[channel][token];
    }
  }
  for (int token = 0; token < kPageTokens; ++token) {
    inverses[token] = inverse_or_zero(std::sqrt(energies[token] / channels));
  }
  for (int64_t channel = 0; channel < channels; ++channel) {
    for (int token = 0; token < kPageTokens; ++token) {
      const float value = page[channel][token] * inverses[token];
      float distance = 0.5f;
      for (int code = 8; code < 15; ++code) {
        distance += std::abs(value) > (q4_level(code) + q4_level(code + 1)) / 2 ? 1.0f : 0.0f;
      }
      const float code = kMiddleCode + std::copysign(distance, value);
      page[channel][token] = code;
      level_energies[token] += q4_level(code) * q4_level(code);
    }
  }
  for (int token = 0; token < kPageTokens; ++token) {
    scales[token] = bfloat16_bits(std::sqrt(energies[token] / level_energies[token]));
  }
}

// One head of one sequence, whose exact tokens are float32 or the bits of bfloat16.
template <class Exact>
class Head {
 public:
  Head(const KVCache& cache, int64_t head)
      : cache_(cache), head_(head), exact_(reinterpret_cast<Exact*>(cache.exact_tokens(head))) {}

  // `scratch` has room for twice a page's keys or values.
  void append(int64_t position, const float* key, const float* value, float* scratch) const {
    const int slot = position % kPageTokens;
    write(key, cache_.key_size, exact_ + slot, kPageTokens);
    write(value, cache_.value_size, exact_ + cache_.ring_values() + slot * cache_.value_size, 1);
    if (position < kFirstTokens) {
      write(key, cache_.key_size, exact_ + cache_.first_keys() + slot, kFirstTokens);
      write(value, cache_.value_size, exact_ + cache_.first_values() + slot * cache_.value_size, 1);
    }
    if (slot < kPageTokens - 1) return;
    const int64_t page = position / kPageTokens;
    if (cache_.is_packed()) return pack(page, reinterpret_cast<Channel*>(scratch));
    std::memcpy(cache_.page_keys(head_, page), exact_, cache_.first_keys() * sizeof(Exact));
  }

 private:
  static constexpr bool kIsFloat = std::is_same_v<Exact, float>;

  static void write(const float* from, int64_t channels, Exact* to, int64_t stride) {
    for (int64_t channel = 0; channel < channels; ++channel) {
      if constexpr (kIsFloat) {
        to[channel * stride] = from[channel];
      } else {
        to[channel * stride] = bfloat16_bits(from[channel]);
      }
    }
  }

  // The ring's keys or values, by channel. A sequence's first tokens are unlike all others, and are
  // never read from a page, so their neighbours stand in for them.
  static void read(const Exact* ring, int64_t channels, bool are_values, bool is_first_page,
                   Channel* page) {
    for (int64_t channel = 0; channel < channels; ++channel) {
      for (int token = 0; token < kPageTokens; ++token) {
        const Exact held =
            ring[are_values ? token * channels + channel : channel * kPageTokens + token];
        if constexpr (kIsFloat) {
          page[channel][token] = held;
        } else {
          page[channel][token] = from_bfloat16(held);
        }
      }
      if (is_first_page) std::copy_n(page[channel] + kFirstTokens, kFirstTokens, page[channel]);
    }
  }

  void pack(int64_t index, Channel* page) const {
    const PageFactors factors = cache_.page_factors(head_, index);
    read(exact_, cache_.key_size, false, index == 0, page);
    for (int64_t channel = 0; channel < cache_.key_size; ++channel) {
      standardize(page[channel], factors.key_means[channel], factors.key_spreads[channel]);
    }
    encode(page, cache_.key_size, false, factors.key_scales, cache_.page_keys(head_, index));
    read(exact_ + cache_.ring_values(), cache_.value_size, true, index == 0, page);
    encode(page, cache_.value_size, true, factors.value_scales, cache_.page_values(head_, index));
  }

  void encode(Channel* page, int64_t channels, bool are_values, uint16_t* scales, char* out) const {
    const bool is_q4 = cache_.format == CacheFormat::kQ4;
    rotate(page, channels, cache_.signs.matrix<const float>(0));
    (is_q4 ? round_to_q4 : round_to_q8)(page, channels, scales);
    float *const by_channel = reinterpret_cast<float*>(page), *codes = by_channel;
    const int64_t count = channels * kPageTokens;
    if (are_values) {
      codes += count;
      for (int token = 0; token < kPageTokens; ++token) {
        for (int64_t channel = 0; channel < channels; ++channel) {
          codes[token * channels + channel] = by_channel[channel * kPageTokens + token];
        }
      }
    }
    for (int64_t byte = 0; is_q4 && byte < count / 2; ++byte) {
      codes[byte] += 16 * codes[byte + count / 2];
    }
    for (int64_t byte = 0; byte < (is_q4 ? count / 2 : count); ++byte) {
      out[byte] = static_cast<char>(static_cast<int>(codes[byte]));
    }
  }

  const KVCache& cache_;
  int64_t head_;
  Exact* exact_;
};

}  // namespace

void KVCache::check() const {
  for (int64_t size : {key_size, value_size}) {
    require(size > 0 && size <= kLargestHead && size % kChannelMultiple == 0,
            "a head's size must be a positive multiple of 16");
  }
  counts.require(DType::kS32, std::max<int64_t>(counts.count, 1), 1, 2);
  require(capacity > 0 && capacity <= INT32_MAX / 2, "the cache's length is out of range");
  const int64_t all_heads = sequences() * std::max<int64_t>(heads(), 1);
  const int64_t channels = key_size + value_size;
  const int64_t page_count = std::max<int64_t>(capacity / kPageTokens, 1);
  const bool is_wide = format == CacheFormat::kQ8 || format == CacheFormat::kFloat32;
  const DType exact_type = is_wide ? DType::kF32 : DType::kU16;
  exact.require(exact_type, sequences(), heads(), (kPageTokens + kFirstTokens) * channels);
  pages.require(is_packed() ? DType::kU8 : exact_type, all_heads, page_count,
                kPageTokens * channels / (format == CacheFormat::kQ4 ? 2 : 1));
  if (is_packed())
    factors.require(DType::kU16, all_heads, page_count, 2 * (kPageTokens + key_size));
  signs.require(DType::kF32, 1, 1, kBlock);
  for (int64_t sequence = 0; sequence < sequences(); ++sequence) {
    require(length(sequence) >= 0 && padding(sequence) >= 0, "a cache's counts are negative");
  }
}

// The cache's arrays are both operands and results. `counts` are those after the tokens are added.
void append_to_cache(const Kernels&, int64_t threads, const Call& call) {
  const KVCache cache{call};
  cache.check();
  // float32 [sequences, tokens, heads * size]
  const Matrices keys = call.array("keys"), values = call.array("values");
  keys.require(DType::kF32, cache.sequences(), keys.height, cache.heads() * cache.key_size);
  values.require(DType::kF32, cache.sequences(), keys.height, cache.heads() * cache.value_size);

  // A key's channels go to as many cache lines, each of which takes as long as 64 multiplications.
  const int64_t work = keys.count * keys.width * std::max<int64_t>(8 * keys.height, 64);
  const int64_t workers = workers_for(work, threads);
  const int64_t floats = 2 * kPageTokens * std::max(cache.key_size, cache.value_size);
  const Aligned<float> scratch = allocate<float>(workers * floats);
  parallel_for(workers, cache.pages.count, [&](int64_t head, int64_t worker) {
    const int64_t sequence = head / cache.heads(), within = head % cache.heads();
    const int64_t tokens = keys.height - cache.padding(sequence);
    const int64_t start = cache.length(sequence) - tokens;
    if (start < 0 || cache.length(sequence) > cache.capacity) return;  // Attention then gives NaN.
    const float* key = keys.matrix<const float>(sequence) + within * cache.key_size;
    const float* value = values.matrix<const float>(sequence) + within * cache.value_size;
    for (int64_t token = 0; token < tokens; ++token) {
      const auto append = [&](const auto& of_head) {
        of_head.append(start + token, key + token * keys.width, value + token * values.width,
                       scratch.get() + worker * floats);
      };
      if (cache.exact.dtype == DType::kF32) {
        append(Head<float>(cache, head));
      } else {
        append(Head<uint16_t>(cache, head));
      }
    }
  });
}

}  // namespace gizquant
