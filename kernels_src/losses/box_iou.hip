// Losses of the overlap of two boxes: 1 - IoU, and a penalty that still moves boxes that lie apart.
//
// A row is a box's four numbers. The areas that two boxes do not share are sums of thin strips, and
// not differences, so nearly equal boxes keep their digits. A box that is given by its size is
// never turned into corners, whose rounding would swamp a small box far from the origin.
#pragma once

#include "rows/rows.hip"

namespace cupyloss {

enum BoxFormat { kCorners, kCornerAndSize, kCentreAndSize };
enum BoxPenalty { kNoPenalty, kEmptyHull, kCentreDistance, kDistanceAndAspect };

// With kChecks, a target that has a negative side makes its row NaN.
template <class P, int kFormat, int kPenalty, bool kChecks = true>
struct BoxIou {
  using Real = typename P::Real;

  Real eps;

  struct Sums {
    Real of[2][4] = {};  // By box and column.
  };
  using Slopes = Sums;

  template <int N>
  DEVICE void add(Sums& boxes, const Sample<P>&, const Column<P> (&columns)[N]) const {
    UNROLL for (const Column<P>& column : columns) {
      for_each_number(
          [&](int box, int i) { boxes.of[box][i] += column.index == i ? column.x[box] : Real(0); });
    }
  }

  DEVICE Sums merge(Sums a, const Sums& b) const {
    for_each_number([&](int box, int i) { a.of[box][i] += b.of[box][i]; });
    return a;
  }

  DEVICE Real finish(const Sums& boxes, const Sample<P>&, Real upstream, Slopes& slopes) const {
    const Sides sides[2] = {{boxes, 0}, {boxes, 1}};
    const Sides &x = sides[0], &y = sides[1];
    const bool overlap = x.shared > 0 && y.shared > 0;
    Real alone = 0;
    UNROLL for (int box = 0; box < 2; ++box) {
      alone +=
          overlap ? x.beyond[box] * y.own[box] + x.shared * y.beyond[box] : x.own[box] * y.own[box];
    }
    const Real shared = overlap ? x.shared * y.shared : Real(0), joint = shared + alone + eps;
    const Real per_joint = reciprocal_or_zero(joint);
    const Real miss = joint == 0 ? Real(1) : (alone + eps) * per_joint;

    // The derivatives by the union's area, and along each axis by the sides and the offset.
    Real loss = miss, by_union = shared * per_joint * per_joint;
    Real by_hull[2] = {}, by_offset[2] = {}, by_side[2][2] = {};
    if constexpr (kPenalty == kEmptyHull) {
      const Real hull = x.hull * y.hull, per_hull = reciprocal_or_zero(hull + eps);
      const Real empty = x.beyond[0] * y.beyond[1] + x.beyond[1] * y.beyond[0];
      loss += (overlap ? empty : hull - alone) * per_hull;
      by_union -= per_hull;
      UNROLL for (int k = 0; k < 2; ++k) by_hull[k] =
          joint * per_hull * (sides[1 - k].hull * per_hull);
    } else if constexpr (kPenalty != kNoPenalty) {
      const Real per_diagonal = reciprocal_or_zero(x.hull * x.hull + y.hull * y.hull + eps);
      const Real distance = (x.offset * x.offset + y.offset * y.offset) * per_diagonal;
      loss += distance;
      UNROLL for (int k = 0; k < 2; ++k) {
        by_hull[k] = -2 * distance * sides[k].hull * per_diagonal;
        by_offset[k] = sides[k].offset * per_diagonal;
      }
    }
    if constexpr (kPenalty == kDistanceAndAspect) loss += aspect_penalty(x, y, miss, by_side);

    if (kChecks && (x.own[1] < 0 || y.own[1] < 0)) loss = upstream = not_a_number<Real>();

    Slopes by_corner;
    for_each_number([&](int box, int i) {
      const int k = i % 2;
      const Real outward = i < 2 ? -1 : 1,
                 lead = (i < 2 ? sides[k].low : sides[k].high) * (box ? -outward : outward);
      // The outer of the two corners bounds the hull, and the inner one the intersection.
      const Real outer = lead == 0 ? Real(0.5) : Real(lead > 0);
      const Real by_shared = overlap ? -(per_joint + by_union) * sides[1 - k].shared : Real(0);
      const Real growth = by_union * sides[1 - k].own[box] + by_side[box][k] + outer * by_hull[k] +
                          (1 - outer) * by_shared;
      by_corner.of[box][i] = outward * growth + (box ? -by_offset[k] : by_offset[k]);
    });
    for_each_number([&](int box, int i) {
      const Real low = by_corner.of[box][i % 2], high = by_corner.of[box][i % 2 + 2];
      const Real by_place = kFormat == kCorners ? low : low + high;
      const Real by_size = kFormat == kCentreAndSize ? (high - low) / 2 : high;
      slopes.of[box][i] = (i < 2 ? by_place : by_size) * upstream;
    });
    return loss;
  }

  DEVICE Terms<Real, 2> differentiate(const Slopes& slopes, const Column<P>& column) const {
    // A choice by index would put the slopes into scratch memory.
    Terms<Real, 2> terms{0, {-Real(0), -Real(0)}};
    for_each_number([&](int box, int i) {
      const Real slope = slopes.of[box][i];
      terms.gradient[box] += column.index == i ? slope : -Real(0);
    });
    return terms;
  }

 private:
  // Lengths along one axis.
  struct Sides {
    Real own[2], beyond[2];  // Of each box, and of its parts outside the other.
    Real shared, hull;
    Real low, high, offset;  // How far the first box's two ends and centre lie past the second's.

    DEVICE Sides(const Sums& boxes, int k) {
      const auto &a = boxes.of[0], &b = boxes.of[1];
      const Real step = a[k] - b[k], growth = a[k + 2] - b[k + 2];
      if constexpr (kFormat == kCorners) {
        own[0] = a[k + 2] - a[k];
        own[1] = b[k + 2] - b[k];
        low = step;
        high = growth;
        shared = minimum(a[k + 2], b[k + 2]) - maximum(a[k], b[k]);
        hull = maximum(a[k + 2], b[k + 2]) - minimum(a[k], b[k]);
      } else {
        constexpr Real kBelow = kFormat == kCentreAndSize ? 0.5 : 0;  // The share below its place.
        own[0] = a[k + 2];
        own[1] = b[k + 2];
        low = step - kBelow * growth;
        high = step + (1 - kBelow) * growth;
        // From each box's low end to the other's high end.
        const Real spans[] = {step + ((1 - kBelow) * own[0] + kBelow * own[1]),
                              (kBelow * own[0] + (1 - kBelow) * own[1]) - step};
        shared = minimum(minimum(own[0], own[1]), minimum(spans[0], spans[1]));
        hull = maximum(maximum(own[0], own[1]), maximum(spans[0], spans[1]));
      }
      beyond[0] = rectify(-low) + rectify(high);
      beyond[1] = rectify(low) + rectify(-high);
      offset = (low + high) / 2;
    }
  };

  template <class Body>
  DEVICE static void for_each_number(const Body& body) {
    UNROLL for (int n = 0; n < 8; ++n) body(n / 4, n % 4);
  }

  // Its weight counts as a constant in the gradient, as its authors define it.
  DEVICE Real aspect_penalty(const Sides& x, const Sides& y, Real miss,
                             Real (&by_side)[2][2]) const {
    constexpr Real kScale = 0.4052847345693511;  // 4 / pi^2
    const auto angle = [&](int box) {
      return arc_tangent(x.own[box] == 0 ? Real(0) : x.own[box] * reciprocal(y.own[box]));
    };
    const Real turn = angle(0) - angle(1), mismatch = kScale * turn * turn;
    const Real weight = mismatch * reciprocal_or_zero(miss + mismatch + eps);
    UNROLL for (int box = 0; box < 2; ++box) {
      // The square of a tiny side would underflow.
      const Real longer = maximum(magnitude(x.own[box]), magnitude(y.own[box]));
      const Real unit = longer < Limits<Real>::kTiny ? Real(0) : reciprocal(longer);
      const Real width = x.own[box] * unit, height = y.own[box] * unit;
      const Real size = maximum(width * width + height * height, Real(0.5));
      const Real rate = (box ? -2 : 2) * kScale * weight * turn * (unit * reciprocal(size));
      by_side[box][0] = rate * height;
      by_side[box][1] = -rate * width;
    }
    return weight * mismatch;
  }
};

template <class P, int kFormat, int kPenalty>
using AnyBoxIou = BoxIou<P, kFormat, kPenalty, false>;

}  // namespace cupyloss
