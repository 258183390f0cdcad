// The kernels that every instruction set has. Each header needs only those above it.

// clang-format off
#include "hadamard.h"
#include "chunks.h"
#include "prefetch.h"
#include "prepare_token.h"
#include "decoders.h"
#include "factors.h"
#include "sub_scales.h"
#include "gemv_float.h"
#include "gemv_w4.h"
#include "decode_panel.h"
#include "tokens.h"
#include "gemm_float.h"
#include "choose_decoder.h"
#include "tile.h"
#include "nearest.h"
#include "feedback.h"
#include "encoder.h"
#include "trellis_product.h"
#include "viterbi.h"
#include "dense_product.h"
#include "small_gemm.h"
#include "attend.h"
// clang-format on

// This is constant, so that a CPU without these instructions runs none of them to read it.
constexpr Kernels kKernels{kName,          prepare_token, multiply_tile,
                           encode_rows,    search_ring,   multiply_strands,
                           multiply_dense, attend,        kTables == Tables::kShuffled};
