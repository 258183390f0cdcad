// Which decoder serves which kind of levels. Only what is named here is compiled, and compiling it
// is most of the build.

struct DecodeKernels {
  // If this is set, the other kernels read its result in place of the weight's codes.
  void (*widen_codes)(Panel, uint32_t* bytes) = nullptr;
  void (*broadcast)(const Levels&, const Activations&, BroadcastInputs&) = nullptr;
  void (*gemv_float32)(const Panel&, GemvPrefetcher, const Floats* inputs) = nullptr;
  void (*decode_to_floats)(const Panel&, FloatPanel&) = nullptr;
  void (*decode_to_int8)(const Panel&, Int8Panel&) = nullptr;
};

template <class D, bool kMayHaveMultipliers = false>
void use_for_floats(const Weight& weight, DecodeKernels& kernels) {
  kernels.decode_to_floats = decode_to_floats<D, false>;
  if constexpr (D::kBits < 16) {  // 16-bit codes have no scales.
    if (scaling_of(weight) == Scaling::kOfLevels)
      kernels.decode_to_floats = decode_to_floats<D, true>;
  }
  kernels.broadcast = broadcast_floats;
  kernels.gemv_float32 = gemv_float32<D, Multipliers::kNone>;
  if constexpr (kMayHaveMultipliers) {
    if (weight.multipliers.present()) kernels.gemv_float32 = gemv_with_multipliers<D>;
  }
}

template <int kBits>
void choose_for_floats(const Weight& weight, DecodeKernels& kernels) {
  constexpr bool kMultiplies = gemv_takes_multipliers(kBits);
  const LevelKind kind = weight.levels.kind;
  if constexpr (kBits <= 4 && kTables == Tables::kPermuted) {
    return use_for_floats<PermutedTable<kBits>, kMultiplies>(weight, kernels);
  } else if constexpr (kBits <= 4 && kTables == Tables::kShuffled) {
    if (kind == LevelKind::kTable) {
      return use_for_floats<SmallTable<kBits>, kMultiplies>(weight, kernels);
    }
    return use_for_floats<SmallBF16Table<kBits>, kMultiplies>(weight, kernels);
  } else if constexpr (kBits > 4) {
    if (kind == LevelKind::kIntegers) {
      return use_for_floats<Integers<kBits>, kMultiplies>(weight, kernels);
    }
    if constexpr (kTables != Tables::kGathered) {
      if (kind == LevelKind::kMirroredBF16Table && !weight.multipliers.present()) {
        return use_for_floats<MirroredTable<kBits>>(weight, kernels);
      }
      if (kind == LevelKind::kE4M3 || kind == LevelKind::kE5M2) {
        return use_for_floats<ByteFloats<8>>(weight, kernels);
      }
    }
  }
  if constexpr (kBits < 8) kernels.widen_codes = widen_codes<kBits>;
  use_for_floats<AnyTable<>, true>(weight, kernels);
}

template <int kBits = 8>
void choose_decoder(const Weight& weight, Route route, DecodeKernels& kernels) {
  const Levels& levels = weight.levels;
  if (levels.kind == LevelKind::kBF16) {
    return use_for_floats<HalfFloats<LevelKind::kBF16>>(weight, kernels);
  }
  if (levels.kind == LevelKind::kF16) {
    return use_for_floats<HalfFloats<LevelKind::kF16>>(weight, kernels);
  }
  if constexpr (kBits > 1) {
    if (levels.bits < kBits) return choose_decoder<kBits - 1>(weight, route, kernels);
  }
  choose_for_floats<kBits>(weight, kernels);
  if constexpr (kTables != Tables::kGathered) {
    if (is_int8(route) && !weight.multipliers.present()) kernels.widen_codes = nullptr;
    const bool regrouped = weight.scales.segments() > 1;
    kernels.decode_to_int8 = regrouped ? decode_to_int8<Int8Decoder<kBits>, true>
                                       : decode_to_int8<Int8Decoder<kBits>, false>;
    if constexpr (kBits == 5 || kBits == 6) {
      if (levels.kind != LevelKind::kIntegers) {
        kernels.decode_to_int8 = decode_to_int8<MirroredInt8Table<kBits>, false>;
      }
    }
  }
  // Where one permutation looks a level up, that is cheaper than the mantissas.
  constexpr bool kPermutes = kBits <= 4 && kTables == Tables::kPermuted;
  if constexpr (kBits <= 6 && kTables != Tables::kGathered && !kPermutes) {
    if (route == Route::kGemvFloat32 && levels.kind == LevelKind::kIntegers &&
        !weight.multipliers.present()) {
      kernels.broadcast = broadcast_for_mantissas<MantissaIntegers<kBits>>;
      kernels.gemv_float32 = gemv_float32<MantissaIntegers<kBits>, Multipliers::kNone>;
    }
  }
}
