// The Python module. It includes no torch header, so one build serves every version of torch:
// it asks a tensor for its address, and takes None as null.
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

using To = std::tuple<Address, Address, Address, Address, Address, bool>;  // The fields of Output.

template <class T>
Output<T> output(const To& to) {
  return std::apply([](auto... fields) { return Output<T>{fields...}; }, to);
}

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
  PYBIND11_TYPE_CASTER(Address, const_name("Tensor"));

  bool load(handle source, bool) {
    static const handle method = PyUnicode_InternFromString("data_ptr");
    value.value = source.is_none() ? 0 : source.attr(method)().cast<std::uintptr_t>();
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
  py::class_<Geometry>(m, "Geometry").def(py::init<int, int, int, int, int, int, int, bool, int>());
  py::class_<Sides>(m, "Sides").def(py::init<int, int, int, int, int>());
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
      .def("odds",
           [](K isa, A logits, A anchor, float sign, A out, Index rows, Index width, int) {
             isa.odds(logits, anchor, sign, out, rows, width);
           })
      .def("plane",
           [](K isa, A z, A normal, A gap, int norm, A move, A length, Index rows, Index normals, Index width,
              int threads) { isa.plane(z, normal, gap, norm, move, length, rows, normals, width, threads); },
           unlocked)
      .def("packed_size", [](K isa, Geometry g) { return isa.packed_size(g); })
      .def("pack",
           [](K isa, Geometry g, A weight, A scale, A packed, int threads) {
             isa.pack({g, weight, scale}, packed, threads);
           },
           unlocked)
      .def("conv",
           [](K isa, Geometry g, Sides sides, A weight, A scale, A packed, A x, A bias, To to, int threads) {
             isa.conv({{g, weight, scale}, sides, x, packed, bias, output<float>(to)}, threads);
           },
           unlocked)
      .def("weight_gradient",
           [](K isa, Geometry g, Sides sides, A x, A grad, A out, int threads) {
             isa.weight_gradient({{g}, sides, x}, grad, out, threads);
           },
           unlocked)
      .def("pool",
           [](K isa, bool half, Geometry g, Sides sides, A x, A choices, To to, int threads) {
             if (half) isa.pool_half({sides, g, x, choices, output<Half>(to)}, threads);
             else isa.pool({sides, g, x, choices, output<float>(to)}, threads);
           },
           unlocked)
      .def("pointwise",
           [](K isa, bool half, A x, A scale, A bias, A addend_scale, To to, Index pixels, Index channels, int threads) {
             if (half) isa.pointwise_half({x, scale, bias, addend_scale, output<Half>(to), pixels, channels}, threads);
             else isa.pointwise({x, scale, bias, addend_scale, output<float>(to), pixels, channels}, threads);
           },
           unlocked)
      .def("moments",
           [](K isa, A first, A second, A first_centre, A second_centre, A out, Index pixels, Index channels, int threads) {
             isa.moments({first, second, first_centre, second_centre, pixels, channels}, out, threads);
           },
           unlocked);
}
