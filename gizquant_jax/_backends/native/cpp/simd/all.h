// The kernels that every instruction set has, in the order of their dependence.

// clang-format off
#include "chunks.h"
#include "prefetch.h"
#include "decoders.h"
#include "factors.h"
#include "stream.h"
#include "stream_grid.h"
#include "expand.h"
#include "tokens.h"
#include "float_products.h"
#include "choose_decoder.h"
#include "tile.h"
#include "encoder.h"
// clang-format on
