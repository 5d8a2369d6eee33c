#include "api.h"

#ifdef __x86_64__
#include <immintrin.h>
#define FR_X86_LANES 16

FR_BEGIN_TARGET("avx512f,avx512dq,avx512bw,avx512vl,avx2,fma")
namespace fastrobust::avx512 {
constexpr char kName[] = "avx512";
constexpr int kLanes = FR_X86_LANES, kRegisters = 32;
#include "kernels.h"
}  // namespace fastrobust::avx512
FR_END_TARGET
#endif
