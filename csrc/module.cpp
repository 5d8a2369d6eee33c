// The Python module. It includes no torch header, so one build serves every version of torch:
// tensors arrive as addresses, with 0 for an absent one.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "api.h"

namespace py = pybind11;
using namespace fastrobust;

namespace {

struct Address {
  std::uintptr_t value;

  template <class T>
  operator T*() const { return reinterpret_cast<T*>(value); }
};

// The builds that this CPU can run, the fastest first.
std::vector<const Kernels*> available() {
  std::vector<const Kernels*> builds;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
    builds.push_back(&avx512::kernels);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) builds.push_back(&avx2::kernels);
#endif
  builds.push_back(&baseline::kernels);
  return builds;
}

void run_sites(Sites sites, const std::string& name, const py::args& arguments) {
  std::vector<Index> words(arguments.size());
  for (std::size_t i = 0; i < words.size(); ++i) {
    if (py::isinstance<py::float_>(arguments[i])) {
      const double value = arguments[i].cast<double>();
      std::memcpy(&words[i], &value, sizeof value);
    } else {
      words[i] = arguments[i].cast<Index>();
    }
  }
  const py::gil_scoped_release unlocked;
  sites(name, words);
}

}  // namespace

template <>
struct py::detail::type_caster<Address> {
  PYBIND11_TYPE_CASTER(Address, const_name("int"));

  bool load(handle source, bool) {
    value.value = source.cast<std::uintptr_t>();
    return true;
  }
};

PYBIND11_MODULE(_fastrobust_C, m) {
  using A = Address;
  using K = const Kernels&;
  const py::call_guard<py::gil_scoped_release> unlocked;

  m.def("available", available, py::return_value_policy::reference);
#ifdef FR_CUDA
  m.attr("ON_HOST") = cuda::kOnHost;
  m.def("cuda_sites", [](const std::string& name, const py::args& args) { run_sites(cuda::launch, name, args); });
#endif
  py::class_<Geometry>(m, "Geometry").def(py::init<int, int, int, int, int, int, int, bool, bool>());
  py::class_<Kernels>(m, "Kernels")
      .def_readonly("name", &Kernels::name)
      .def("sites", [](K isa, const std::string& name, const py::args& args) { run_sites(isa.sites, name, args); })
      .def("start",
           [](K isa, A x, A norm, A eps, A keys, A out, Index rows, Index images, Index width, int threads) {
             isa.start({x, norm, eps, rows, images, width}, keys, out, threads);
           },
           unlocked)
      .def("step",
           [](K isa, A x, A norm, A eps, A z, A grad, A size, A k, A out, A peak, Index rows, Index images,
              Index width, int threads) {
             isa.step({x, norm, eps, rows, images, width}, z, grad, size, k, out, peak, threads);
           },
           unlocked)
      .def("topk",
           [](K isa, A scores, A k, A out, Index rows, Index width, int threads) {
             isa.topk(scores, k, out, rows, width, threads);
           },
           unlocked)
      .def("pair",
           [](K isa, A h, A distance, A grad, Index rows, Index width, int threads) {
             isa.pair(h, distance, grad, rows, width, threads);
           },
           unlocked)
      .def("plane",
           [](K isa, A z, A normal, A gap, int norm, A move, A length, Index rows, Index normals, Index width,
              int threads) { isa.plane(z, normal, gap, norm, move, length, rows, normals, width, threads); },
           unlocked)
      .def("packed_size", [](K isa, Geometry g) { return isa.packed_size(g); })
      .def("pack",
           [](K isa, Geometry g, A weight, A scale, A packed, int threads) {
             isa.pack(g, weight, scale, packed, threads);
           },
           unlocked)
      .def("conv",
           [](K isa, Geometry g, A x, A packed, A bias, A addend, A gate, A out, bool relu, int batch, int in_h,
              int in_w, int out_h, int out_w, int threads) {
             isa.conv({g, x, packed, bias, addend, gate, out, relu, batch, in_h, in_w, out_h, out_w}, threads);
           },
           unlocked)
      .def("pointwise",
           [](K isa, A x, A scale, A bias, A addend, A gate, A out, bool relu, Index pixels, Index channels,
              int threads) { isa.pointwise({x, scale, bias, addend, gate, out, relu, pixels, channels}, threads); },
           unlocked);
}
