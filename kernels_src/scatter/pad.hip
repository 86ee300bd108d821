// The gradient of an index without arrays that leaves cells out. A thread takes packs of the
// target, and looks up which of their elements the source has. So each is written once, and whole.
//
// With kWholePacks the source has all of a pack or none, and the first axis is cut in packs.
#pragma once

#include "scatter/scatter.hip"

namespace cupyloss {

template <class C>
struct Pad {
  using Arguments = Addresses<C>;
  using Real = typename C::Real;
  using Index = typename C::Index;
  using Source = typename C::Source;
  using Target = typename C::Target;

  // An axis of the target, of which the source has `taken` places, `step` apart from `low` on.
  struct Cut {
    Divisor length, step;  // The first axis has its length in packs.
    i64 low, taken;
    Offsets<2> stride;
  };

  struct Geometry {
    i64 packs, source_start;
    Cut axes[C::kRank];  // Fastest first.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const Index packs = Index(g.packs), step = blockDim.x, batch = step * C::kDepth;
    for (Index first = blockIdx.x * batch + threadIdx.x; first < packs;
         first += gridDim.x * batch) {
      typename Source::template Loaded<kPiece> pieces[C::kDepth][kPieces] = {};
      char* targets[C::kDepth];
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        targets[i] = fetch(g, a, lesser(first + i * step, packs - 1), pieces[i]);
      }
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        Real values[C::kWidth];
        UNROLL for (int j = 0; j < C::kWidth; ++j) {
          values[j] = widen<Real>(pieces[i][j / kPiece].get(j % kPiece));
        }
        if (first + i * step < packs) {
          Target::store(targets[i], 0, narrow<typename Target::Type>(values));
        }
      }
    }
  }

 private:
  static constexpr int kPiece = C::kWholePacks ? C::kWidth : 1, kPieces = C::kWidth / kPiece;

  // Whether the source has this place of an axis. If so, `from` moves there.
  template <bool kSteps>
  DEVICE static bool find(const Cut& cut, Index place, const char*& from) {
    const Index ahead = place - Index(cut.low);
    const Index own = kSteps ? cut.step.quotient(greater(ahead, Index(0))) : ahead;
    const auto number = Unsigned<sizeof(Index)>(own);
    from += i64(number) * cut.stride[kSource];
    const bool is_on_step = !kSteps || own * Index(cut.step.value) == ahead;
    return is_on_step & (number < Unsigned<sizeof(Index)>(cut.taken));
  }

  // Loads what the source has of a pack, and returns the pack's address in the target.
  template <class Piece>
  DEVICE static char* fetch(const Geometry& g, const Arguments& a, Index pack,
                            Piece (&pieces)[kPieces]) {
    const char* row = a.address[kSourceAddress] + g.source_start;
    char* to = a.address[kTargetAddress];
    bool has_row = true;
    Index places[C::kRank];
    UNROLL for (int axis = 0; axis < C::kRank; ++axis) {
      const Cut& cut = g.axes[axis];
      places[axis] = axis < C::kRank - 1 ? cut.length.remainder(pack) : pack;
      pack = cut.length.quotient(pack);
      to += i64(Unsigned<sizeof(Index)>(places[axis])) * cut.stride[kTarget];
      if (axis > 0) has_row &= find<true>(cut, places[axis], row);
    }
    UNROLL for (int j = 0; j < kPieces; ++j) {
      const char* from = row;
      if (find<C::kSteps>(g.axes[0], places[0] * kPieces + j, from) & has_row) {
        pieces[j] = Source::template load<kPiece>(from, 0);
      }
    }
    return to;
  }
};

}  // namespace cupyloss
