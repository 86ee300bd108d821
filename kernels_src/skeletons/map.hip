// An elementwise loss whose operands agree on the fast axis, or are small enough for the cache to
// hide that they do not. Each thread has kDepth packs of kWidth elements in flight.
//
// Where rows have gaps between them and are not whole packs, a pack may reach past the end of its
// row. With kStraddles each of its elements is located on its own. With kPeels, for long rows, such
// packs are left out, and a block's first threads take one of their elements each.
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
    i64 columns;  // Of a row. With kPeels the first axis may be longer, to make it whole packs.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const auto scales = L::scales(g.buffers, a);
    const Index size = Index(g.space.size), whole = size - size % C::kWidth;
    const Index step = blockDim.x * C::kWidth, batch = step * C::kDepth;
    const Index own = threadIdx.x * C::kWidth;
    Totals totals;
    for (Index first = blockIdx.x * batch + own; first < (C::kPeels ? size + own : whole);
         first += gridDim.x * batch) {
      Packs<C, C::kWidth> in[C::kDepth];
      bool exists[C::kDepth];
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        exists[i] = (first + i * step < whole) & !is_left_out(g, first + i * step);
        if (exists[i]) load(g, a, first + i * step, in[i]);
      }
      Packs<C, 1> single;
      const Index peeled = C::kPeels ? find_peeled(g, first - own, batch) : size;
      if (peeled < size) load(g, a, peeled, single);
      Real sum = 0;
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        if (exists[i]) sum += evaluate(g, a, scales, first + i * step, in[i]);
      }
      if (peeled < size) sum += evaluate(g, a, scales, peeled, single);
      totals.value += sum;
    }
    if (const Index last = whole + threadIdx.x; !C::kPeels && blockIdx.x == 0 && last < size) {
      Packs<C, 1> in;
      load(g, a, last, in);
      totals.value += evaluate(g, a, scales, last, in);
    }
    if constexpr (L::kSums) L::commit(totals, g.buffers, a);
  }

 private:
  DEVICE static bool is_left_out(const Geometry& g, Index pack) {
    return C::kPeels && g.space.length[0].remainder(pack) > Index(g.columns) - C::kWidth;
  }

  // This thread's element of the packs that the batch at `start` leaves out, if below the size.
  DEVICE static Index find_peeled(const Geometry& g, Index start, Index batch) {
    const Divisor& pitch = g.space.length[0];
    const Index row = pitch.quotient(start) + Index(threadIdx.x / C::kWidth);
    const Index end = row * Index(pitch.value) + Index(g.columns), pack = end & -C::kWidth;
    const Index own = pack + threadIdx.x % C::kWidth;
    const bool is_padding = (own >= end) & (Index(pitch.value) > Index(g.columns));
    const bool exists = (pack < lesser(end, start + batch)) & !is_padding;
    return exists ? own : Index(g.space.size);
  }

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
    const i64 step = L::template Array<kSlot>::distance(g.space.stride[0][kSlot]);
    if constexpr (C::kRank == 1 || C::kStraddles) return a.address[kSlot] + position * step;
    // A constant step saves its multiplications.
    auto space = g.space;
    space.stride[0].bytes[kSlot] = step;
    return a.address[kSlot] + space.locate(position)[kSlot];
  }
};

}  // namespace cupyloss
