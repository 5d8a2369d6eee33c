// The kernels, included once per instruction set, inside a namespace that defines kName, kLanes
// (floats in a vector) and kRegisters.

namespace {

#include "simd.h"
#include "narrow.h"

#include "noise.h"
#include "rows.h"
#include "odds.h"
#include "plane.h"
#include "sites.h"

#include "gemm.h"
#include "pointwise.h"
#include "pool.h"
#include "moments.h"

#include "weights.h"
#include "direct.h"
#include "thin.h"
#include "schemes.h"
#include "winograd.h"
#include "weight_gradient.h"

#include "conv.h"

}  // namespace

const Kernels kernels = {kName, start, step, topk, pair, odds, plane, packed_size, pack, conv, weight_gradient,
                         pool<float>, pool<Half>, pointwise<float>, pointwise<Half>, moments, sites};
