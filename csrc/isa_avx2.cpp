#include "api.h"

#ifdef __x86_64__
#include <immintrin.h>
#define FR_X86_LANES 8

FR_BEGIN_TARGET("avx2,fma")
namespace fastrobust::avx2 {
constexpr char kName[] = "avx2";
constexpr int kLanes = FR_X86_LANES, kRegisters = 16;
#include "kernels.h"
}  // namespace fastrobust::avx2
FR_END_TARGET
#endif
