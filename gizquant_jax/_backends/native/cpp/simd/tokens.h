// Running a microkernel, which keeps the sums of a few tokens in registers, over all the tokens.

template <class Microkernel, int kTokens>
GIZQUANT_INLINE void run_for_count(const Panel& panel, const void* weights, int64_t first,
                                   int64_t count) {
  if (count == kTokens) return Microkernel::template run<kTokens>(panel, weights, first);
  if constexpr (kTokens > 1) run_for_count<Microkernel, kTokens - 1>(panel, weights, first, count);
}

template <class Microkernel, int kMostTokens>
void for_all_tokens(const Panel& panel, const void* weights) {
  for (int64_t first = 0, count; first < panel.x.tokens; first += count) {
    int64_t left = panel.x.tokens - first;
    // The last two groups are evened out, since a few tokens could not hide the latency of their
    // sums.
    count = left <= kMostTokens ? left : std::min<int64_t>((left + 1) / 2, kMostTokens);
    run_for_count<Microkernel, kMostTokens>(panel, weights, first, count);
  }
}
