// The kernels, included once per instruction set, inside a namespace that defines kName, kLanes
// (floats in a vector) and kRegisters.

namespace {

#include "simd.h"

#include "noise.h"
#include "rows.h"
#include "plane.h"
#include "sites.h"

#include "gemm.h"
#include "pointwise.h"

#include "direct.h"
#include "scatter.h"
#include "schemes.h"
#include "winograd.h"

#include "conv.h"

}  // namespace

const Kernels kernels = {kName, start, step, topk, pair, plane, packed_size, pack, conv, pointwise, sites};
