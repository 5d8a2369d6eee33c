// Operations in which each site (a pixel, or a lattice node) is computed alone. The same source
// serves the CPU, where a Vec is a run of sites, and CUDA, where it is one thread's float.
//
// An operation is a struct of its arguments, each 8 bytes wide, in the order that Python passes
// them. Its call computes the n sites of `row` from `at` on. Arrays are planar: (rows, planes, sites).
// The includer defines Vec and its functions, and `each`, which calls an operation on every site.

FR_INLINE Vec lerp(Vec a, Vec b, Vec share) { return a + share * (b - a); }

// The values at `at`, which may reach past either end of the plane. Those lanes mean nothing.
FR_INLINE Vec nearby(const float* plane, int at, int sites) {
  if (at >= 0 && at + kLanes <= sites) return load(plane + at);
  const IVec place = at + lane_numbers();
  return gather(plane, ((place >= 0) & (place < sites)) ? place : IVec{});
}

struct Pixels {
  Vec row, column;
  int at;
};

FR_INLINE Pixels pixels_at(int at, int width) {
  const Vec column = to_float(at % width + lane_numbers());
  const Vec wraps = floor((column + 0.5f) * (1.f / width));
  return {wraps + float(at / width), column - wraps * float(width), at};
}

#include "field.h"

#include "flow.h"
#include "lattice.h"
#include "transport.h"

template <class Operation>
void unpack(const std::vector<Index>& words) {
  Operation operation;
  if (words.size() != sizeof operation / sizeof(Index) + 3) throw std::length_error("Wrong argument count.");
  std::memcpy(&operation, words.data(), sizeof operation);
  const Index* const last = &words.back();
  each(operation, last[-2], int(last[-1]), last[0]);
}

// `words` are the operation's arguments, the rows, the sites in a row, and the threads or stream.
void sites(const std::string& name, const std::vector<Index>& words) {
  if (name == "warp") return unpack<Warp>(words);
  if (name == "warp_gradient") return unpack<WarpGradient>(words);
  if (name == "flow_step") return unpack<FlowStep>(words);
  if (name == "corner_step") return unpack<CornerStep>(words);
  if (name == "lattice_step") return unpack<LatticeStep>(words);
  if (name == "transport") return unpack<Transport>(words);
  throw std::invalid_argument(name);
}
