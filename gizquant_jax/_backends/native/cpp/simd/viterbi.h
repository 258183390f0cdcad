// Viterbi's search through one ring, with states along the lanes.
//
// A window is a state followed by a new code, and also an old code followed by the next state.
// The search keeps each state's cost but no back pointers: the walk back visits one state for each
// weight, and recomputes its choice. Levels and targets are small whole numbers, so a squared error
// is exact, and instruction sets agree to the bit whether or not they fuse it with the addition.

template <int kBits>
class Viterbi {
 public:
  static void run(const Search& search) {
    // The best path across the ring's start, free at both ends, gives the state to start and end
    // in.
    float seam[2 * kSeam];
    std::copy_n(search.targets + kRingSize - kSeam, kSeam, seam);
    std::copy_n(search.targets, kSeam, seam + kSeam);
    std::fill_n(search.costs, kStates, 0.0f);
    const float* last = advance(search, seam, 2 * kSeam);
    const int cheapest = std::min_element(last, last + kStates) - last;
    const int closing = walk_back(search, seam, kSeam, 2 * kSeam, cheapest);

    std::fill_n(search.costs, kStates, INFINITY);
    search.costs[closing] = 0;
    advance(search, search.targets, kRingSize);
    walk_back(search, search.targets, 0, kRingSize, closing);
  }

 private:
  static constexpr int kCodes = 1 << kBits, kStates = 1 << (own_window(kBits) - kBits);
  // A window's *middle* is the bits between its oldest code and its newest. It has this many
  // values.
  static constexpr int kMiddles = kStates / kCodes;
  // Vectors of states whose minima are taken side by side.
  static constexpr int kAtOnce = 4;

  // The cost of the predecessor of each next state in a vector. States with one middle share it.
  static GIZQUANT_INLINE Floats predecessors(const float* costs) {
    if constexpr (kCodes >= kLanes) return splat(*costs);
    Floats predecessors;
    GIZQUANT_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) predecessors[lane] = costs[lane / kCodes];
    return predecessors;
  }

  // Computes the cost of the cheapest path into each state. `before` is [oldest code, middle], and
  // `after` is [middle, newest code].
  static GIZQUANT_INLINE void relax(const float* levels, const float* before, float target,
                                    float* after) {
    for (unsigned first = 0; first < kStates; first += kAtOnce * kLanes) {
      Floats best[kAtOnce];
      for (Floats& costs : best) costs = splat(INFINITY);
      const float* so_far = before + first / kCodes;
      GIZQUANT_PRAGMA(GCC unroll 4)
      for (int oldest = 0; oldest < kCodes; ++oldest, so_far += kMiddles) {
        GIZQUANT_UNROLL
        for (int vector = 0; vector < kAtOnce; ++vector) {
          const Floats error =
              splat(target) - load<Floats>(levels + oldest * kStates + first + vector * kLanes);
          const Floats cost =
              multiply_add(error, error, predecessors(so_far + vector * kLanes / kCodes));
          best[vector] = lesser(best[vector], cost);
        }
      }
      GIZQUANT_UNROLL
      for (int vector = 0; vector < kAtOnce; ++vector) {
        store(after + first + vector * kLanes, best[vector]);
      }
    }
  }

  // Fills in the costs after each of `count` targets, and returns the last of them.
  static const float* advance(const Search& search, const float* targets, int count) {
    float* before = search.costs;
    for (int place = 0; place < count; ++place, before += kStates) {
      relax(search.levels, before, targets[place], before + kStates);
    }
    return before;
  }

  // Writes the codes from `first` to `end` of the path into `state`. Returns its state before them.
  static int walk_back(const Search& search, const float* targets, int first, int end, int state) {
    for (int place = end - 1; place >= first; --place) {
      const int newest = state % kCodes, middle = state / kCodes;
      const float* levels = search.levels + state;
      const float* before = search.costs + place * kStates + middle;
      // No cost is negative, so their bits sort as they do. An integer minimum needs no branch.
      uint64_t best = UINT64_MAX;
      for (int oldest = 0; oldest < kCodes; ++oldest) {
        const float error = targets[place] - levels[oldest * kStates];
        const float cost = error * error + before[oldest * kMiddles];
        best = std::min(best, uint64_t{load<uint32_t>(&cost)} * kCodes + oldest);
      }
      search.codes[place] = newest;
      state = static_cast<int>(best % kCodes) * kMiddles + middle;
    }
    return state;
  }
};

inline void search_ring(const Search& search, int bits) {
  constexpr void (*kByWidth[])(const Search&) = {Viterbi<2>::run, Viterbi<3>::run, Viterbi<4>::run,
                                                 Viterbi<5>::run, Viterbi<6>::run};
  kByWidth[bits - kNarrowestOwn](search);
}
