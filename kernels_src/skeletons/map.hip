// An elementwise loss whose operands agree on the fast axis, or are small enough for the cache to
// hide that they do not. Each thread has kDepth packs of kWidth elements in flight.
#pragma once

#include "skeletons/elements.hip"

namespace cupyloss {

template <class C>
struct Map {
  using L = Loss<C>;
  using Arguments = typename L::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;

  struct Geometry {
    Buffers buffers;
    Space<C::kRank, L::kSlots> space;
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const auto scales = L::scales(g.buffers, a);
    const Index size = Index(g.space.size), whole = size - size % C::kWidth;
    const Index step = blockDim.x * C::kWidth, batch = step * C::kDepth;
    Totals totals;
    for (Index first = blockIdx.x * batch + threadIdx.x * C::kWidth; first < whole;
         first += gridDim.x * batch) {
      Packs<C, C::kWidth> in[C::kDepth];
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        if (first + i * step < whole) load(g, a, first + i * step, in[i]);
      }
      Real sum = 0;
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        if (first + i * step < whole) sum += evaluate(g, a, scales, first + i * step, in[i]);
      }
      totals.value += sum;
    }
    if (const Index last = whole + threadIdx.x; blockIdx.x == 0 && last < size) {
      Packs<C, 1> in;
      load(g, a, last, in);
      totals.value += evaluate(g, a, scales, last, in);
    }
    if constexpr (L::kSums) L::commit(totals, g.buffers, a);
  }

 private:
  // When packs straddle the ends of rows, an operand that is not dense has no single step.
  template <class Array>
  static constexpr bool kIsScattered = C::kStraddles && Array::kAccess >= kStrided;

  template <int N>
  DEVICE static void load(const Geometry& g, const Arguments& a, Index first, Packs<C, N>& in) {
    Elements<C>::for_each_read([&](auto slot) {
      constexpr int kSlot = decltype(slot)::kValue;
      using Array = typename L::template Array<kSlot>;
      auto& pack = in.template of<kSlot>();
      if constexpr (kIsScattered<Array>) {
        UNROLL for (int i = 0; i < N; ++i) {
          pack.set(i, Array::read(a.address[kSlot] + g.space.locate(first + i)[kSlot]));
        }
      } else {
        pack = Array::template load<N>(address<kSlot>(g, a, first), g.space.stride[0][kSlot]);
      }
    });
  }

  template <int N>
  DEVICE static Real evaluate(const Geometry& g, const Arguments& a,
                              const typename L::Scales& scales, Index first,
                              const Packs<C, N>& in) {
    return Elements<C>::evaluate(in, a, scales, [&](auto slot, const auto& pack) {
      constexpr int kSlot = decltype(slot)::kValue;
      using Array = typename L::template Array<kSlot>;
      if constexpr (kIsScattered<Array>) {
        UNROLL for (int i = 0; i < N; ++i) {
          Array::write(a.address[kSlot] + g.space.locate(first + i)[kSlot], pack.get(i));
        }
      } else {
        Array::store(address<kSlot>(g, a, first), g.space.stride[0][kSlot], pack);
      }
    });
  }

  template <int kSlot>
  DEVICE static char* address(const Geometry& g, const Arguments& a, Index position) {
    if constexpr (C::kRank == 1 || C::kStraddles) {
      return a.address[kSlot] +
             position * L::template Array<kSlot>::distance(g.space.stride[0][kSlot]);
    }
    return a.address[kSlot] + g.space.locate(position)[kSlot];
  }
};

}  // namespace cupyloss
