// An elementwise loss whose operands agree on the fast axis, or are small enough for the cache to
// hide that they do not. Each thread has kDepth packs of kWidth elements in flight.
//
// Where rows have gaps between them and are not whole packs, a pack may reach past the end of its
// row. The operands of kScatteredSlots then go element by element, in spans of kSpan that reach
// into one more row at most.
#pragma once

#include "elements/elements.hip"

namespace cupyloss {

template <class C>
struct ElementsPacks {
  using L = Loss<C>;
  using Arguments = typename L::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;

  struct Geometry {
    Buffers buffers;
    Labels labels;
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
      Real sum = -Real(0);  // Unlike +0, it can be left out of an addition.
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
    // An earlier launch has counted the labels, and one thread hands that on.
    if (C::kMeanByWeight && blockIdx.x == 0 && threadIdx.x == 0) {
      totals.weight = *a.template buffer<Real>(g.buffers.weight);
    }
    if constexpr (L::kSums) L::commit(totals, g.buffers, a);
  }

 private:
  template <int kSlot>
  static constexpr bool kIsScattered = C::kScatteredSlots >> kSlot & 1;

  // Neighbouring elements of a scattered operand. Only its two ends have to be located.
  template <int kSlot, int N>
  struct Span {
    using Array = typename L::template Array<kSlot>;
    static constexpr int kSize = lesser(N, C::kSpan);

    const i64 step;
    char *const head, *const tail;
    const Index in_first_row;

    DEVICE Span(const Geometry& g, const Arguments& a, Index first)
        : step(Array::distance(g.space.stride[0][kSlot])),
          head(address<kSlot>(g, a, first)),
          tail(address<kSlot>(g, a, first + kSize - 1)),
          in_first_row(Index(g.space.length[0].value) - g.space.length[0].remainder(first)) {}

    DEVICE bool follows_head(int i) const { return i == 0 || (i < kSize - 1 && i < in_first_row); }

    DEVICE char* at(int i) const {
      return (follows_head(i) ? head : tail - (kSize - 1) * step) + i * step;
    }

    DEVICE auto read(int i) const {
      if constexpr (Array::kAccess != kBroadcast) return Array::read(at(i));
      const auto first = Array::read(head), last = Array::read(tail);
      return follows_head(i) ? first : last;
    }
  };

  // Calls `visit(i, span, own)` for each element i of a pack, which is number `own` of its span.
  template <int kSlot, int N, class Visit>
  DEVICE static void for_each_scattered(const Geometry& g, const Arguments& a, Index first,
                                        const Visit& visit) {
    using Own = Span<kSlot, N>;
    UNROLL for (int start = 0; start < N; start += Own::kSize) {
      const Own span(g, a, first + start);
      UNROLL for (int i = 0; i < Own::kSize; ++i) visit(start + i, span, i);
    }
  }

  template <int N>
  DEVICE static void load(const Geometry& g, const Arguments& a, Index first, Packs<C, N>& in) {
    Elements<C>::for_each_read([&](auto slot) {
      constexpr int kSlot = decltype(slot)::kValue;
      using Array = typename L::template Array<kSlot>;
      auto& pack = in.template of<kSlot>();
      if constexpr (kIsScattered<kSlot>) {
        for_each_scattered<kSlot, N>(
            g, a, first, [&](int i, const auto& span, int own) { pack.set(i, span.read(own)); });
      } else {
        pack = Array::template load<N>(address<kSlot>(g, a, first), g.space.stride[0][kSlot]);
      }
    });
  }

  template <int N>
  DEVICE static Real evaluate(const Geometry& g, const Arguments& a,
                              const typename L::Scales& scales, Index first,
                              const Packs<C, N>& in) {
    const auto store = [&](auto slot, const auto& pack) {
      constexpr int kSlot = decltype(slot)::kValue;
      using Array = typename L::template Array<kSlot>;
      if constexpr (kIsScattered<kSlot>) {
        for_each_scattered<kSlot, N>(g, a, first, [&](int i, const auto& span, int own) {
          Array::write(span.at(own), pack.get(i));
        });
      } else {
        Array::store(address<kSlot>(g, a, first), g.space.stride[0][kSlot], pack);
      }
    };
    constexpr bool kOneUpstream = Elements<C>::kUpstreamRepeats && !kIsScattered<kUpstream>;
    constexpr bool kLabelRepeats = L::template Array<kLabels>::kAccess == kBroadcast;
    constexpr int kRows = !kLabelRepeats ? 0 : !kIsScattered<kLabels> ? 1 : C::kSpan >= N ? 2 : 0;
    return Elements<C>::template evaluate<kOneUpstream, kRows>(in, a, scales, store, g.labels);
  }

  template <int kSlot>
  DEVICE static char* address(const Geometry& g, const Arguments& a, Index position) {
    const i64 step = L::template Array<kSlot>::distance(g.space.stride[0][kSlot]);
    constexpr bool kIsLinear = C::kRank == 1 || (C::kScatteredSlots && !kIsScattered<kSlot>);
    if constexpr (kIsLinear) return a.address[kSlot] + position * step;
    // A constant step saves its multiplications.
    auto space = g.space;
    space.stride[0].bytes[kSlot] = step;
    return a.address[kSlot] + space.locate(position)[kSlot];
  }
};

}  // namespace cupyloss
