// The gradient of rows whose class axis is slow in memory, where the columns lie back to back but
// begin inside sectors, as those of (batch, vocabulary, odd time) do. The L2 cache pays dearly for
// a store to part of a sector. So the columns are taken as one run, a plane, in aligned packs.
//
// A thread's packs lie `pitch` whole columns apart. Each then holds the same kWidth rows, whose
// states stay in registers, even if the pack reaches from one column into the next.
#pragma once

#include "rows/rows.hip"

namespace cupyloss {

template <class C>
struct RowsPlanes {
  using L = Loss<C>;
  using R = Rows<C>;
  using Arguments = typename L::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;
  using Place = typename R::Place;

  struct Geometry {
    typename R::Layout layout;
    Space<C::kRank, L::kSlots> planes;
    Divisor groups;  // Of blockDim.x packs, in `pitch` columns.
    Divisor rows;    // Of a plane.
    Divisor pitch;
    Place row_stride, pitch_step;
    i64 alignment;  // In elements, a power of two: where a plane's packs begin.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const Index tasks = Index(g.planes.size * g.groups.value);
    const Index size = Index(g.layout.columns * g.rows.value);
    const Index step = Index(g.pitch.value * g.rows.value);
    for (Index done = blockIdx.x; done < tasks; done += gridDim.x) {
      // What was read last is the likeliest to be in the cache.
      const Index task = tasks - 1 - done;
      const Place plane = g.planes.locate(g.groups.quotient(task));
      constexpr int kLead = C::kAlignedSlot;
      const Index head =
          elements_to_boundary<Array<kLead>>(a.address[kLead] + plane[kLead], u32(g.alignment));
      const Index end = size - (size - head) % C::kWidth;
      const Index own = g.groups.remainder(task) * blockDim.x + threadIdx.x;
      if (const Index first = head + own * C::kWidth; own * C::kWidth < step && first < end) {
        const Index count = g.pitch.quotient(g.rows.quotient(end - 1 - first)) + 1;
        write<C::kWidth, C::kDepth>(g, a, plane, first, count);
      }
      // The elements before and after the packs.
      if (const Index at = own < head ? own : own - head + end; at < size) {
        write<1, 1>(g, a, plane, at, 1);
      }
    }
  }

 private:
  template <int kSlot>
  using Array = typename L::template Array<kSlot>;

  // Takes `count` packs of N elements, from position `first` of the plane on.
  template <int N, int kDepth>
  DEVICE static void write(const Geometry& g, const Arguments& a, const Place& plane, Index first,
                           Index count) {
    const Place start = plane.advanced(first, g.row_stride);
    const auto find = [&](auto slot, Index pack) {
      constexpr int kSlot = decltype(slot)::kValue;
      return a.address[kSlot] + start.advanced(pack, g.pitch_step)[kSlot];
    };
    Packs<C, N> batch[kDepth] = {};
    const auto load = [&](Index pack) {
      R::load_across(
          batch, [&](auto slot) { return find(slot, pack); }, g.pitch_step, g.row_stride,
          count - pack);
    };

    load(0);
    typename R::State states[N];
    Index begin[N];  // The first column of each row.
    UNROLL for (int r = 0; r < N; ++r) {
      begin[r] = g.rows.quotient(first + r);
      const Place row = plane.advanced(g.rows.remainder(first + r), g.row_stride);
      states[r] = R::for_marks(R::saved_state(g.layout.buffers, a, row));
    }
    NO_UNROLL for (Index pack = 0; pack < count; load(pack += kDepth)) {
      R::write_across(
          a, states,
          [&](int r, int i) {
            const Index index = begin[r] + lesser(pack + i, count - 1) * Index(g.pitch.value);
            return R::column(g.layout, batch[i], r, index, R::class_weight(g.layout, a, index));
          },
          Constant<kDepth>{}, [&](auto slot) { return find(slot, pack); }, g.pitch_step,
          g.row_stride, count - pack);
    }
    // The label's column has been written like any other.
    UNROLL for (int r = 0; r < N && R::kHasLabels; ++r) {
      const Index ahead = states[r].label - begin[r];
      if (ahead < 0 || g.pitch.remainder(ahead) || g.pitch.quotient(ahead) >= count) continue;
      R::store_label(states[r], [&](auto slot, const auto& result) {
        using To = Array<decltype(slot)::kValue>;
        To::put(find(slot, g.pitch.quotient(ahead)) + r * To::kBytes, result[0]);
      });
    }
  }
};

}  // namespace cupyloss
