// Which decoder serves which levels.

struct DecodeKernels {
  void (*spread)(const Levels&, const Activations&, SpreadInputs&) = nullptr;
  void (*stream)(const Panel&, StreamPrefetcher, const Floats* inputs) = nullptr;
  void (*expand_floats)(const Panel&, FloatPanel&) = nullptr;
  void (*expand_bytes)(const Panel&, BytePanel&) = nullptr;
};

template <class D>
void use_for_floats(const Weight& weight, Route route, DecodeKernels& kernels) {
  const bool scaled = scaling_of(weight) == Scaling::kOfLevels;
  kernels.expand_floats = scaled ? expand_floats<D, true> : expand_floats<D, false>;
  if (route != Route::kStreamedFloats) return;
  kernels.spread = spread_floats;
  kernels.stream = stream_floats<D, Grid::kNone>;
  if constexpr (streams_with_multipliers(D::kBits)) {
    if (weight.multipliers.present()) kernels.stream = stream_with_multipliers<D>;
  }
}

template <class D>
void use_for_bytes(const Weight& weight, Route route, DecodeKernels& kernels) {
  bool regrouped = weight.scales.segments() > 1;
  kernels.expand_bytes = regrouped ? expand_bytes<D, true> : expand_bytes<D, false>;
  if (route == Route::kStreamedBytes) kernels.spread = spread_quads;
}

template <int kBits>
void choose_for_width(const Weight& weight, Route route, DecodeKernels& kernels) {
  const Decoding decoding = weight.levels.decoding;
  // A permutation is cheaper still.
  constexpr bool kPermutes = kBits <= 4 && kTables == Tables::kPermuted;
  if constexpr (kBits <= 6 && kTables != Tables::kGathered && !kPermutes) {
    using D = MantissaIntegers<kBits>;
    if (route == Route::kStreamedFloats && D::serves(weight.levels) &&
        !weight.multipliers.present()) {
      kernels.spread = spread_for_mantissas<D>;
      kernels.stream = stream_floats<D, Grid::kNone>;
      return;
    }
  }
  if constexpr (kBits > 4) {
    if (decoding == Decoding::kInteger) {
      if constexpr (kTables != Tables::kGathered)
        use_for_bytes<Integers<kBits>>(weight, route, kernels);
      return use_for_floats<Integers<kBits>>(weight, route, kernels);
    }
    if constexpr (kTables != Tables::kGathered && kBits == 8) {
      if (decoding == Decoding::kByteFloat) {
        return use_for_floats<ByteFloats<kBits>>(weight, route, kernels);
      }
    }
    if constexpr (kTables != Tables::kGathered) {
      if (decoding == Decoding::kMirroredTable) {
        return use_for_floats<MirroredTable<kBits>>(weight, route, kernels);
      }
    }
    use_for_floats<GatheredTable<kBits>>(weight, route, kernels);
  } else if constexpr (kTables == Tables::kGathered) {
    use_for_floats<GatheredTable<kBits>>(weight, route, kernels);
  } else {
    use_for_bytes<SmallInt8Table<kBits>>(weight, route, kernels);
    if constexpr (kTables == Tables::kPermuted) {
      use_for_floats<PermutedTable<kBits>>(weight, route, kernels);
    } else if (decoding == Decoding::kSmallBF16Table) {
      use_for_floats<SmallBF16Table<kBits>>(weight, route, kernels);
    } else {
      use_for_floats<SmallTable<kBits>>(weight, route, kernels);
    }
  }
}

template <int kBits = 8>
DecodeKernels choose_decoder(const Weight& weight, Route route) {
  DecodeKernels kernels;
  if (weight.levels.decoding == Decoding::kBF16) {
    use_for_floats<HalfFloats<Decoding::kBF16>>(weight, route, kernels);
  } else if (weight.levels.decoding == Decoding::kF16) {
    use_for_floats<HalfFloats<Decoding::kF16>>(weight, route, kernels);
  } else if (weight.levels.bits == kBits) {
    choose_for_width<kBits>(weight, route, kernels);
  } else if constexpr (kBits > 1) {
    return choose_decoder<kBits - 1>(weight, route);
  }
  return kernels;
}
