#include "api.h"

#ifdef __x86_64__
FR_BEGIN_TARGET("avx512f,avx512dq,avx512bw,avx512vl,avx2,fma")
namespace fastrobust::avx512 {
constexpr char kName[] = "avx512";
constexpr int kLanes = 16, kRegisters = 32;
#include "kernels.h"
}  // namespace fastrobust::avx512
FR_END_TARGET
#endif
