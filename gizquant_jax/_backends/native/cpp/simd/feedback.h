// Error feedback within a block, as in `_encoding/block_feedback.py`. Values are in units of plain
// rounding's scale, so that their squares stay in range.

static_assert(kFeedbackTrials == kBatch);

// `matrix @ values`, for a matrix that has zeros above its diagonal.
inline void multiply_lower(const float* matrix, const Block& values, Block& products) {
  constexpr int kRows = 8;  // So many sums hide the latency of an addition.
  GIZQUANT_KEEP_LOOP
  for (int first = 0; first < kBlock; first += kRows) {
    Floats sums[kRows] = {};
    GIZQUANT_KEEP_LOOP
    for (int input = 0; input < first + kRows; ++input) {
      for (int row = 0; row < kRows; ++row) {
        sums[row] += values[input] * matrix[(first + row) * kBlock + input];
      }
    }
    for (int row = 0; row < kRows; ++row) products[first + row] = sums[row];
  }
}

class BlockFeedback {
 public:
  GIZQUANT_INLINE BlockFeedback(const Encoding& encoding, const Codebook& codebook, int64_t block)
      : codebook_(codebook),
        multiples_(encoding.feedback_trials),
        feedback_matrix_(encoding.feedback_matrices + block * kBlock * kBlock),
        error_weights_(encoding.error_weights + block * kBlock),
        loss_triangle_(encoding.loss_triangles + block * kBlock * kBlock) {}

  // Takes the `targets` of plain rounding, which are the weights over their bfloat16 `scale`. In
  // the rows where feedback has the lower loss, it replaces both.
  void improve(Block& targets, Floats& scale) {
    const Floats inverse = inverse_or_zero(scale);
    Batch stored_trials, trials;
    for (int k = 0; k < kBatch; ++k) {
      stored_trials[k] = low_bfloat16(to_bfloat16(scale * multiples_[k]));
      trials[k] = stored_trials[k] * inverse;
    }
    Fit fits[kBatch] = {};
    round_at(trials, targets, fits);

    // Each trial's scale is refitted to its codes, and the least loss wins.
    Floats best_loss = splat(INFINITY), best_scale = {}, best_trial = {};
    Ints best = {};
    for (int k = 0; k < kBatch; ++k) {
      const Fit& fit = fits[k];
      const Floats gain = 1 + fit.overlap * inverse_or_zero(fit.energy);
      const Floats refitted = low_bfloat16(to_bfloat16(stored_trials[k] * gain));
      const Floats change = refitted * inverse_or_zero(stored_trials[k]) - 1;
      const Floats loss = fit.loss + change * (change * fit.energy - 2 * fit.overlap);
      const Ints wins = loss < best_loss;
      best = wins ? k + Ints{} : best;
      best_loss = wins ? loss : best_loss;
      best_scale = wins ? refitted : best_scale;
      best_trial = wins ? trials[k] : best_trial;
    }

    Block levels, errors, plain_errors;
    const Floats to_level = inverse_or_zero(best_trial), from_level = best_scale * inverse;
    for (int input = 0; input < kBlock; ++input) {
      Floats error = errors_[input][0];
      for (int k = 1; k < kBatch; ++k) error = best == k ? errors_[input][k] : error;
      levels[input] = (targets[input] - error) * to_level;
      errors[input] = targets[input] - levels[input] * from_level;
    }
    for (int first = 0; first < kBlock; first += kBatch) {
      Batch nearest;
      codebook_.nearest_levels(targets + first, nearest);
      for (int k = 0; k < kBatch; ++k) plain_errors[first + k] = targets[first + k] - nearest[k];
    }
    const Ints is_better = undamped_loss(errors) < undamped_loss(plain_errors);
    for (int input = 0; input < kBlock; ++input) {
      targets[input] = is_better ? levels[input] : targets[input];
    }
    scale = is_better ? best_scale : scale;
  }

 private:
  // Inner products under the damped hessian.
  struct Fit {
    Floats loss;     // Of the errors with themselves.
    Floats overlap;  // Of the errors with the rounded values.
    Floats energy;   // Of the rounded values with themselves.
  };

  // Rounds the inputs one after another, at all trial scales side by side, and fills `errors_`.
  GIZQUANT_INLINE void round_at(const Batch& scales, const Block& values, Fit (&fits)[kBatch]) {
    Batch inverses;
    for (int k = 0; k < kBatch; ++k) inverses[k] = inverse_or_zero(scales[k]);
    Block fed_values;
    multiply_lower(feedback_matrix_, values, fed_values);
    GIZQUANT_KEEP_LOOP
    for (int input = 0; input < kBlock; ++input) {
      const float* feedback = feedback_matrix_ + input * kBlock;
      Batch targets, unscaled, levels;
      for (Floats& target : targets) target = values[input];
      GIZQUANT_KEEP_LOOP
      for (int earlier = 0; earlier < input; ++earlier) {
        for (int k = 0; k < kBatch; ++k) targets[k] += errors_[earlier][k] * feedback[earlier];
      }
      for (int k = 0; k < kBatch; ++k) unscaled[k] = targets[k] * inverses[k];
      codebook_.nearest_levels(unscaled, levels);
      for (int k = 0; k < kBatch; ++k) {
        const Floats rounded = levels[k] * scales[k];
        errors_[input][k] = values[input] - rounded;
        // In the basis of the LDL factors, the hessian is the diagonal of the error weights.
        const Floats miss = targets[k] - rounded;
        const Floats fed_rounded = values[input] + fed_values[input] - miss;
        const Floats weighted_miss = miss * error_weights_[input];
        fits[k].loss += weighted_miss * miss;
        fits[k].overlap += weighted_miss * fed_rounded;
        fits[k].energy += fed_rounded * fed_rounded * error_weights_[input];
      }
    }
  }

  GIZQUANT_INLINE Floats undamped_loss(const Block& errors) const {
    Block products;
    multiply_lower(loss_triangle_, errors, products);
    Floats loss = {};
    for (int input = 0; input < kBlock; ++input) loss += errors[input] * products[input];
    return loss;
  }

  const Codebook& codebook_;
  const float *multiples_, *feedback_matrix_, *error_weights_, *loss_triangle_;
  Batch errors_[kBlock];
};
