// What every CPU of the architecture has: NEON on 64-bit Arm, SSE2 on x86-64.
#include "api.h"

namespace fastrobust::baseline {
#ifdef __aarch64__
constexpr char kName[] = "neon";
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr char kName[] = "baseline";
constexpr int kLanes = 4, kRegisters = 16;
#endif
#include "kernels.h"
}  // namespace fastrobust::baseline
