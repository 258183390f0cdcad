// Viterbi's search through one ring, with states along the lanes.
//
// A window is a state followed by a new code, and also an old code followed by the next state.
// Only the costs of the states are kept, and not the choices: walking back, one state's choice is
// cheap to make again. Levels and targets are small whole numbers, so a squared miss is exact, and
// instruction sets agree to the bit whether or not they fuse it with the addition.

template <int kBits>
class Viterbi {
 public:
  static void run(const Search& search) {
    // A free path across the seam tells the state in which the ring should close.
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
  // The values of the bits between a window's oldest code and its newest.
  static constexpr int kMiddles = kStates / kCodes;
  // Vectors of states whose minima are taken side by side.
  static constexpr int kAtOnce = 4;

  // The cheapest way into each state, at [newest code, middle]. `before` is [oldest code, width].
  template <int kWidth>
  static GIZQUANT_INLINE void relax(const float* levels, const float* before, float target,
                                    float* after) {
    for (unsigned first = 0; first < kStates; first += kAtOnce * kLanes) {
      Floats best[kAtOnce];
      for (Floats& costs : best) costs = splat(INFINITY);
      const float* so_far = before + first % kWidth;
      GIZQUANT_PRAGMA(GCC unroll 4)
      for (int oldest = 0; oldest < kCodes; ++oldest, so_far += kWidth) {
        GIZQUANT_UNROLL
        for (int vector = 0; vector < kAtOnce; ++vector) {
          const Floats miss =
              splat(target) - load<Floats>(levels + oldest * kStates + first + vector * kLanes);
          const Floats cost =
              multiply_add(miss, miss, load<Floats>(so_far + vector * kLanes % kWidth));
          best[vector] = lesser(best[vector], cost);
        }
      }
      GIZQUANT_UNROLL
      for (int vector = 0; vector < kAtOnce; ++vector) {
        store(after + first + vector * kLanes, best[vector]);
      }
    }
  }

  // A vector that repeats `kMiddles` costs.
  static GIZQUANT_INLINE Floats repeat(const float* costs) {
    using Pairs = uint64_t __attribute__((vector_size(4 * kLanes)));
    Pairs pairs{};
    GIZQUANT_UNROLL
    for (int pair = 0; pair < kLanes / 2; ++pair) {
      pairs[pair] = load<uint64_t>(costs + 2 * pair % kMiddles);
    }
    return as<Floats>(pairs);
  }

  // Moves the top bits of each index, which count the parts, to the bottom.
  template <int kParts>
  static GIZQUANT_INLINE void interleave(const float* __restrict from, float* __restrict to) {
    for (int index = 0; index < kStates / kParts; ++index) {
      for (int part = 0; part < kParts; ++part) {
        to[kParts * index + part] = from[part * (kStates / kParts) + index];
      }
    }
  }

  // From [newest code, middle] to [middle, newest code], two bits at a time.
  template <int kBitsLeft>
  static GIZQUANT_INLINE void transpose(float* from, float* spare, float* to) {
    if constexpr (kBitsLeft <= 2) {
      interleave<1 << kBitsLeft>(from, to);
    } else {
      interleave<4>(from, spare);
      transpose<kBitsLeft - 2>(spare, from, to);
    }
  }

  // Fills in the costs after each of `count` targets, and returns the last of them.
  static const float* advance(const Search& search, const float* targets, int count) {
    float* const spare = search.costs + (kRingSize + 1) * kStates;
    float* before = search.costs;
    for (int place = 0; place < count; ++place, before += kStates) {
      if constexpr (kMiddles >= kLanes) {
        relax<kMiddles>(search.levels, before, targets[place], spare);
      } else {
        // A vector then spans several codes, and needs the same few costs for each.
        alignas(kCacheLine) float repeated[kCodes][kLanes];
        for (int oldest = 0; oldest < kCodes; ++oldest) {
          store(repeated[oldest], repeat(before + oldest * kMiddles));
        }
        relax<kLanes>(search.levels, repeated[0], targets[place], spare);
      }
      transpose<kBits>(spare, spare + kStates, before + kStates);
    }
    return before;
  }

  // Writes the codes from `first` to `end` of the path into `state`. Returns its state before them.
  static int walk_back(const Search& search, const float* targets, int first, int end, int state) {
    for (int place = end - 1; place >= first; --place) {
      const int newest = state % kCodes, middle = state / kCodes;
      const float* levels = search.levels + newest * kMiddles + middle;
      const float* before = search.costs + place * kStates + middle;
      // No cost is negative, so their bits sort as they do. That takes no branch to mispredict.
      uint64_t best = UINT64_MAX;
      for (int oldest = 0; oldest < kCodes; ++oldest) {
        const float miss = targets[place] - levels[oldest * kStates];
        const float cost = miss * miss + before[oldest * kMiddles];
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
