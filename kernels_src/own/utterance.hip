// What CTC and RNN-T share: a sample of some frames, with a padded list of labels.
//
// The functor gives kBlank, which counts from the end if it is negative, and kBlankIsLabel.
#pragma once

#include "own/samples.hip"

namespace cupyloss {

template <class C, class Geometry>
struct Utterance {
  using L = Loss<C>;
  using Index = typename C::Index;

  const Geometry& g;
  const typename L::Arguments& a;
  const i64 number;
  const Offsets<L::kSlots> at = Offsets<L::kSlots>{}.advanced(number, g.sample_step);
  Index frames, labels;  // Both are 0 if either is out of range.
  bool is_bad;

  DEVICE Utterance(const Geometry& g, const typename L::Arguments& a, Index number)
      : g(g), a(a), number(number) {
    constexpr int kFrames = L::template kRowInput<0>, kLength = L::template kRowInput<1>;
    const u64 own_frames = a.template get<kFrames, i64>(at[kFrames]);
    const u64 own_labels = a.template get<kLength, i64>(at[kLength]);
    is_bad = own_frames > u64(g.frames) || own_labels > u64(g.labels);
    frames = is_bad ? 0 : Index(own_frames);
    labels = is_bad ? 0 : Index(own_labels);
  }

  DEVICE i64 blank() const { return C::Op::kBlank + (C::Op::kBlank < 0 ? g.classes : 0); }

  DEVICE i64 label(Index j) const {
    return a.template get<kLabels, i64>(at[kLabels] + j * g.label_step);
  }

  DEVICE bool is_class(i64 label) const {
    return u64(label) < u64(g.classes) && (C::Op::kBlankIsLabel || label != blank());
  }

  // Whether a length or a label is bad. All threads of the block must ask.
  DEVICE bool is_spoiled() const {
    u32 bad = is_bad;
    for (Index j = threadIdx.x; j < labels; j += blockDim.x) bad |= !is_class(label(j));
    return team_reduce(bad, blockDim.x, [](u32 x, u32 y) { return x | y; });
  }

  // What the forward pass leaves for the gradient. For a spoiled sample, it is NaN.
  DEVICE double& log_likelihood() const {
    return a.template buffer<double>(g.buffers.priors + g.likelihoods)[number];
  }
};

}  // namespace cupyloss
