#include "activations.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <numeric>

namespace gizquant {
namespace {

// Applies `butterfly` to each four values that differ only in one base-4 digit of their index.
template <class Butterfly>
void for_digit(float* row, int64_t count, int64_t stride, Butterfly butterfly) {
  if (stride == 1) {  // The inner loop below would have one trip, and would not vectorize.
    for (float* at = row; at < row + count; at += 4) butterfly(at[0], at[1], at[2], at[3]);
    return;
  }
  for (float* group = row; group < row + count; group += 4 * stride) {
    for (float* at = group; at < group + stride; ++at) {
      butterfly(at[0], at[stride], at[2 * stride], at[3 * stride]);
    }
  }
}

void rotate_signed(float* row, int64_t count, const float* signs) {
  const float norm = 1 / std::sqrt(static_cast<float>(kBlock));
  for (float* block = row; block < row + count; block += kBlock) {
    for (int low = 0, high = kBlock / 2; high < kBlock; ++low, ++high) {
      float first = block[low] * signs[low] * norm, second = block[high] * signs[high] * norm;
      block[low] = first + second;
      block[high] = first - second;
    }
  }
  for (int64_t stride : {1, 4, 16}) {
    for_digit(row, count, stride, [](float& a, float& b, float& c, float& d) {
      float a_plus_b = a + b, a_minus_b = a - b, c_plus_d = c + d, c_minus_d = c - d;
      a = a_plus_b + c_plus_d;
      b = a_minus_b + c_minus_d;
      c = a_plus_b - c_plus_d;
      d = a_minus_b - c_minus_d;
    });
  }
}

// The regular Hadamard matrix is a Kronecker power of the 4 x 4 matrix that has -1/2 on its
// antidiagonal and 1/2 elsewhere.
void rotate_regular(float* row, int64_t count, int64_t size) {
  for (int64_t stride = 1; stride < size; stride *= 4) {
    for_digit(row, count, stride, [](float& a, float& b, float& c, float& d) {
      float a_plus_b = a + b, a_minus_b = a - b, c_plus_d = c + d, c_minus_d = c - d;
      a = (a_plus_b + c_minus_d) / 2;
      b = (a_plus_b - c_minus_d) / 2;
      c = (c_plus_d + a_minus_b) / 2;
      d = (c_plus_d - a_minus_b) / 2;
    });
  }
}

// The result is infinite or NaN if any value is. `count` is a multiple of 16.
float largest_magnitude(const float* values, int64_t count) {
  // As integers, magnitudes keep their order and NaN is the greatest. Keeping 16 maxima hides the
  // latency of each comparison.
  int32_t maxima[16] = {};
  for (const float* end = values + count; values < end; values += 16) {
    for (int index = 0; index < 16; ++index) {
      int32_t bits;
      std::memcpy(&bits, values + index, sizeof bits);
      maxima[index] = std::max(maxima[index], bits & 0x7FFFFFFF);
    }
  }
  const int32_t largest = *std::max_element(maxima, maxima + 16);
  float magnitude;
  std::memcpy(&magnitude, &largest, sizeof magnitude);
  return magnitude;
}

float int8_scale(const float* values, int64_t count) {
  return std::max(largest_magnitude(values, count) / 127, FLT_MIN);
}

float nearest_whole(float value) { return value + kRoundingShift - kRoundingShift; }

// Writes a block as 31-bit fixed-point numbers for `Route::kGemvW4`, and returns their scale.
float store_fixed_point(const float* values, uint32_t* words, int32_t* sums) {
  const float scale = std::max(largest_magnitude(values, kBlock) / 32767, FLT_MIN);
  int16_t halves[2][kBlock] = {};
  if (std::isfinite(scale)) {  // Otherwise the scale itself makes the result NaN.
    for (int input = 0; input < kBlock; ++input) {
      float steps = values[input] / scale, high = nearest_whole(steps);
      halves[0][input] = static_cast<int16_t>(high);
      halves[1][input] = static_cast<int16_t>(nearest_whole((steps - high) * kLowHalfSteps));
    }
  }
  std::memcpy(words, halves, sizeof halves);
  for (int half = 0; half < 2; ++half) {
    sums[half] = std::accumulate(halves[half], halves[half] + kBlock, 0);
  }
  return scale;
}

void round_to_int8(const float* values, float scale, int8_t* numbers) {
  if (!std::isfinite(scale)) {  // The scale itself then makes the result NaN.
    std::fill_n(numbers, kBlock, 0);
    return;
  }
  for (int input = 0; input < kBlock; ++input) {
    numbers[input] = static_cast<int8_t>(nearest_whole(values[input] / scale));
  }
}

uint32_t to_bfloat16(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return std::isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

template <class Sum, class Value>
void sum_segments(const Value* values, const ScaleArray& scale_array, Sum* sums) {
  int length = 1 << scale_array.segment_bits;
  for (int segment = 0; segment < scale_array.segments(); ++segment, values += length) {
    sums[segment] = std::accumulate(values, values + length, Sum{0});
  }
}

void store_quads(const int8_t* numbers, bool regrouped, uint32_t* words) {
  int8_t bytes[kQuads][4];
  for (int quad = 0; quad < kQuads; ++quad) {
    for (int byte = 0; byte < 4; ++byte) {
      int input = regrouped ? regrouped_quad_input(quad, byte) : quad_input(quad, byte);
      bytes[quad][byte] = numbers[input];
    }
  }
  std::memcpy(words, bytes, sizeof bytes);
}

}  // namespace

ActivationBuffers::ActivationBuffers(const Weight& weight, Route route, int64_t most_tokens) {
  int64_t count = weight.columns / kBlock * most_tokens;
  if (is_int8(route) || route == Route::kGemvW4) {
    words_ = allocate<uint32_t>(count * words_in_block(route));
    scales_ = allocate<float>(count);
    integer_sums_ = allocate<int32_t>(count * integer_sums_in_block(route, weight));
  } else if (route == Route::kGemmBFloat16) {
    words_ = allocate<uint32_t>(count * words_in_block(route));
  } else {
    values_ = allocate<float>(count * kBlock);
  }
  // A float GEMM needs no sums of inputs, since it adds the offsets to its decoded weights.
  if (weight.offset_array().present() && (is_gemv(route) || is_int8(route))) {
    sums_ = allocate<float>(count * weight.offset_array().segments());
  }
}

Activations ActivationBuffers::for_tokens(int64_t tokens) const {
  return {tokens, values_.get(), words_.get(), scales_.get(), integer_sums_.get(), sums_.get()};
}

float bring_into_range(float* row, int64_t count) {
  constexpr float kExtreme = 0x1p64f, kTowardsOne = 0x1p40f;
  const float largest = largest_magnitude(row, count);
  if (largest >= 1 / kExtreme && largest <= kExtreme) return 1;
  const float factor = largest < 1 ? kTowardsOne : 1 / kTowardsOne;
  for (int64_t input = 0; input < count; ++input) row[input] *= factor;
  return factor;
}

void prepare_token(const Product& product, const Rotation& rotation, Rounding rounding,
                   int64_t token, float* row) {
  const Weight& weight = product.weight;
  const Activations& x = product.x;
  if (rotation.kind == RotationKind::kSignedHadamard) {
    rotate_signed(row, weight.columns, rotation.signs);
  } else if (rotation.kind == RotationKind::kRegularHadamard) {
    rotate_regular(row, weight.columns, rotation.size);
  }
  float scale = rounding == Rounding::kInt8ByToken ? int8_scale(row, weight.columns) : 0;
  for (int64_t block = 0; block < weight.columns / kBlock; ++block) {
    float* values = row + block * kBlock;
    int64_t place = block * x.tokens + token;
    int8_t numbers[kBlock] = {};
    if (rounding == Rounding::kInt8ByBlock) scale = int8_scale(values, kBlock);
    if (rounding == Rounding::kInt8ByBlock || rounding == Rounding::kInt8ByToken) {
      round_to_int8(values, scale, numbers);
      for (int input = 0; input < kBlock; ++input) values[input] = numbers[input] * scale;
    }
    if (is_int8(product.route)) {
      store_quads(numbers, weight.scales.segments() > 1, x.words + place * kQuads);
      // With multipliers, the int8 weights are rounded products, which have no `int8_unit`.
      x.scales[place] = weight.multipliers.present() ? scale : scale * weight.levels.int8_unit;
      sum_segments(numbers, weight.scales, x.integer_sums + place * weight.scales.segments());
    } else if (product.route == Route::kGemvW4) {
      x.scales[place] =
          store_fixed_point(values, x.words + place * kBlock, x.integer_sums + 2 * place);
    } else if (product.route == Route::kGemmBFloat16) {
      uint32_t* pairs = x.words + place * kBlock / 2;
      for (int pair = 0; pair < kBlock / 2; ++pair) {
        pairs[pair] = to_bfloat16(values[2 * pair]) | to_bfloat16(values[2 * pair + 1]) << 16;
      }
    } else {
      std::copy_n(values, kBlock, x.values + place * kBlock);
    }
    if (x.sums) {
      const ScaleArray& offsets = weight.offset_array();
      sum_segments(values, offsets, x.sums + place * offsets.segments());
    }
  }
}

}  // namespace gizquant
