// Rounding a block to a mirrored codebook: the search of `Codebook.fit_scales`, and the packing.

// The inputs of a block, for a vector of rows.
using Block = Floats[kBlock];
// Values that are rounded together, so that they share the loads of the codebook.
constexpr int kBatch = 4;
using Batch = Floats[kBatch];

GIZQUANT_INLINE Floats inverse_or_zero(Floats values) {
  return values == 0 ? Floats{} : 1 / values;
}

class Codebook {
 public:
  GIZQUANT_INLINE explicit Codebook(const Encoding& encoding)
      : encoding_(encoding), count_(1 << (encoding.bits - 1)) {
    for (int index = 1; index < count_; ++index) {
      midpoints_[index - 1] = (encoding.magnitudes[index] + encoding.magnitudes[index - 1]) / 2;
    }
  }

  // The level that is nearest to each target, which is not negative.
  GIZQUANT_INLINE void nearest_magnitudes(const Batch& targets, Batch& levels) const {
    for (Floats& level : levels) level = splat(encoding_.magnitudes[0]);
    GIZQUANT_KEEP_LOOP
    for (int index = 1; index < count_; ++index) {
      const Floats midpoint = splat(midpoints_[index - 1]);
      const Floats above = splat(encoding_.magnitudes[index]);
      for (int k = 0; k < kBatch; ++k) levels[k] = targets[k] > midpoint ? above : levels[k];
    }
  }

  // The same for `kBatch` targets of either sign.
  GIZQUANT_INLINE void nearest_levels(const Floats* targets, Batch& levels) const {
    Batch magnitudes;
    for (int k = 0; k < kBatch; ++k) magnitudes[k] = magnitude(targets[k]);
    nearest_magnitudes(magnitudes, levels);
    for (int k = 0; k < kBatch; ++k) levels[k] = targets[k] < 0 ? -levels[k] : levels[k];
  }

  // Refits the scale once from each start, and then refits the best of those once more.
  Floats find_scale(const Block& values) const {
    Floats mean = {};
    for (const Floats& value : values) mean += magnitude(value);
    mean /= kBlock;
    Fit best = refit(values, mean * encoding_.starts[0]);
    for (int64_t start = 1; start < encoding_.start_count; ++start) {
      Fit fit = refit(values, mean * encoding_.starts[start]);
      best.scale = fit.explained > best.explained ? fit.scale : best.scale;
      best.explained = fit.explained > best.explained ? fit.explained : best.explained;
    }
    return refit(values, best.scale).scale;
  }

  // Packs the codes of the nearest levels. `words` is the first word of these rows in this block.
  void write_codes(const Block& targets, uint32_t* words) const {
    Ints codes[kBlock];
    for (int first = 0; first < kBlock; first += kBatch) {
      Ints batch[kBatch];
      for (int k = 0; k < kBatch; ++k) batch[k] = (targets[first + k] < 0) & count_;
      GIZQUANT_KEEP_LOOP
      for (int index = 1; index < count_; ++index) {
        for (int k = 0; k < kBatch; ++k) {
          batch[k] -= magnitude(targets[first + k]) > midpoints_[index - 1];  // True is -1.
        }
      }
      for (int k = 0; k < kBatch; ++k) codes[first + k] = batch[k];
    }
    // `_core/packing.py` describes the planes. A plane of `width` bits fills `4 * width` words.
    for (int width = 4, start = 0; width > 0; start += encoding_.bits & width, width /= 2) {
      for (int word = 0; word < 4 * (encoding_.bits & width); ++word) {
        Words packed = {};
        for (int shift = 0; shift < 16; shift += width) {
          const Ints* pair = codes + 8 * shift + 2 * word;
          const Words both = as<Words>(pair[0] | pair[1] << 16);
          packed |= (both >> start & ((1u << width) - 1) * 0x10001) << shift;
        }
        store(words + (4 * start + word) * encoding_.rows, packed);
      }
    }
  }

 private:
  struct Fit {
    Floats scale;
    Floats explained;  // The norm of the scaled levels. A greater one leaves less error.
  };

  // The least-squares scale for the levels that are nearest at a trial scale.
  GIZQUANT_INLINE Fit refit(const Block& values, Floats trial) const {
    const Floats inverse = inverse_or_zero(trial);
    Floats overlap = {}, energy = {};
    for (int first = 0; first < kBlock; first += kBatch) {
      Batch targets, levels;
      for (int k = 0; k < kBatch; ++k) targets[k] = magnitude(values[first + k]) * inverse;
      nearest_magnitudes(targets, levels);
      for (int k = 0; k < kBatch; ++k) {
        overlap += levels[k] * magnitude(values[first + k]);
        energy += levels[k] * levels[k];
      }
    }
    Floats norm = {};
    for (int lane = 0; lane < kLanes; ++lane) norm[lane] = std::sqrt(energy[lane]);
    return {overlap * inverse_or_zero(energy), overlap * inverse_or_zero(norm)};
  }

  const Encoding& encoding_;
  const int count_;
  float midpoints_[1 << (kMostEncodedBits - 1)];
};
