// The operations of sites.h for CUDA, a thread to a site. Nothing here allocates or waits, and each
// launch is on the caller's stream, so they can be recorded in a CUDA graph.
#include <cuda_runtime.h>

#include "api.h"

#define FR_INLINE __host__ __device__ __forceinline__
#ifdef __CUDA_ARCH__
#define FR_UNROLL _Pragma("unroll")
#else
#define FR_UNROLL
#endif

namespace fastrobust::cuda {
namespace {

using Vec = float;
using IVec = int;
constexpr int kLanes = 1, kBlock = 256;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

FR_INLINE Vec splat(float value) { return value; }
FR_INLINE IVec lane_numbers() { return 0; }
FR_INLINE Vec load(const float* from, int = 1) { return *from; }
FR_INLINE void store(float* to, Vec v, int) { *to = v; }
FR_INLINE Vec gather(const float* from, IVec at) { return from[at]; }
FR_INLINE Vec to_float(IVec v) { return Vec(v); }
FR_INLINE IVec to_int(Vec v) { return IVec(v); }
FR_INLINE Vec abs(Vec v) { return fabsf(v); }
FR_INLINE Vec sqrt(Vec v) { return sqrtf(v); }
FR_INLINE bool any(bool holds) { return holds; }

#include "elementwise.h"

template <class Operation>
FR_INLINE void visit(const Operation& operation, Index rows, int sites, Index thread) {
  if (thread < rows * sites) operation(thread / sites, int(thread % sites), 1);
}

template <class Operation>
__global__ void __launch_bounds__(kBlock) kernel(Operation operation, Index rows, int sites) {
  visit(operation, rows, sites, Index(blockIdx.x) * kBlock + threadIdx.x);
}

template <class Operation>
void each(const Operation& operation, Index rows, int sites, Index stream) {
  const Index blocks = (rows * sites + kBlock - 1) / kBlock;
  if (stream == kOnHost) {
    for (Index thread = 0; thread < blocks * kBlock; ++thread) visit(operation, rows, sites, thread);
  } else if (blocks) {
    kernel<<<unsigned(blocks), kBlock, 0, reinterpret_cast<cudaStream_t>(stream)>>>(operation, rows, sites);
    if (const cudaError_t error = cudaGetLastError()) throw std::runtime_error(cudaGetErrorString(error));
  }
}

#include "sites.h"

}  // namespace

const Sites launch = sites;

}  // namespace fastrobust::cuda
