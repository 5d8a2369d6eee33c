// What each instruction set's build of the kernels offers. Python checks shapes and dtypes,
// owns every buffer named here, and documents each operation in fastrobust/ops.
#pragma once

// Standard headers come before any target pragma, so that the inline functions which the linker
// merges across builds are compiled for the baseline instruction set.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace fastrobust {

using Index = std::int64_t;

enum Norm : std::int32_t { kLinf = 0, kL1 = 1, kL2 = 2 };

// `rows` rows of `width` floats. Row r is centred on image r % images.
struct Balls {
  const float* x;
  const std::int32_t* norm;
  const float* eps;
  Index rows, images, width;
};

// A convolution over NHWC tensors or, when `transposed`, its input gradient. `in` and `out`
// describe the tensors that this call reads and writes, whichever the direction.
struct Geometry {
  int in_c, out_c, kernel_h, kernel_w, stride, pad_h, pad_w;
  bool transposed;
  int tile;  // The side of a Winograd tile on the convolution's output, or 0 for direct products.
};

struct Sides {
  int batch, in_h, in_w, out_h, out_w;
};

using Half = std::uint16_t;  // A bfloat16.

// Where a layer's result goes, and what happens to it on the way. All but `out` may be null.
// `open` stands for a gate, and `signs` records one, with a bit for each value.
template <class T>
struct Output {
  const T *addend, *gate;
  const std::uint8_t* open;
  T* out;
  std::uint8_t* signs;
  bool relu;
};

// Weights in PyTorch's layout, and a factor for each of the layer's outputs, which may be null.
struct Weights {
  Geometry g;
  const float *values, *scale;
};

struct Conv : Weights, Sides {
  const float *x, *packed, *bias;  // Weights that are not `packed` are read as they are.
  Output<float> to;
};

template <class T>
struct Pool : Sides {
  Geometry g;
  const T* x;
  std::uint8_t* choices;  // Which tap of each window holds its maximum.
  Output<T> to;
};

template <class T>
struct Pointwise {
  const T* x;
  const float *scale, *bias, *addend_scale;  // Each may be null.
  Output<T> to;
  Index pixels, channels;
};

// Two tensors of one shape, and a centre for each channel of each.
struct Moments {
  const float *first, *second, *first_centre, *second_centre;
  Index pixels, channels;
};

// Runs one operation of sites.h.
using Sites = void (*)(const std::string& name, const std::vector<Index>& words);

struct Kernels {
  const char* name;
  void (*start)(Balls, const std::uint32_t* keys, float* out, int threads);
  void (*step)(Balls, const float* z, const float* grad, const float* size, const std::int32_t* k,
               float* out, float* peak, int threads);
  void (*topk)(const float* scores, const std::int32_t* k, float* out, Index rows, Index width,
               int threads);
  void (*pair)(const float* h, float* distance, float* grad, Index rows, Index width, int threads);
  void (*odds)(const float* logits, const Index* anchor, float sign, float* out, Index rows, Index width);
  void (*plane)(const float* z, const float* normal, const float* gap, std::int32_t norm, float* move,
                float* length, Index rows, Index normals, Index width, int threads);
  Index (*packed_size)(Geometry);
  void (*pack)(Weights, float* packed, int threads);
  void (*conv)(Conv, int threads);
  void (*weight_gradient)(Conv, const float* grad, float* out, int threads);
  void (*pool)(Pool<float>, int threads);
  void (*pool_half)(Pool<Half>, int threads);
  void (*pointwise)(Pointwise<float>, int threads);
  void (*pointwise_half)(Pointwise<Half>, int threads);
  void (*moments)(Moments, double* out, int threads);
  Sites sites;
};

namespace avx512 { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace baseline { extern const Kernels kernels; }

namespace cuda {
extern const Sites launch;
constexpr Index kOnHost = -1;  // As the stream: run each thread's code in turn on the CPU, for tests.
}  // namespace cuda

}  // namespace fastrobust

#define FR_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define FR_BEGIN_TARGET(isa) \
  FR_PRAGMA(clang attribute push(__attribute__((target(isa))), apply_to = function))
#define FR_END_TARGET FR_PRAGMA(clang attribute pop)
#else
#define FR_BEGIN_TARGET(isa) FR_PRAGMA(GCC push_options) FR_PRAGMA(GCC target(isa))
#define FR_END_TARGET FR_PRAGMA(GCC pop_options)
#endif
