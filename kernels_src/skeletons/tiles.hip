// A block's view of the tiles of a loss's operands, shared by the two skeletons that use tiles.
#pragma once

#include "core/tile.hip"
#include "skeletons/loss.hip"

namespace cupyloss {

template <class C>
struct Tiles {
  using L = Loss<C>;
  using Arguments = typename L::Arguments;

  const Tile<C::kLeaps> (&tile)[L::kSlots];
  const Arguments& a;
  Offsets<L::kSlots> corner;
  int rows, columns;

  template <int kSlot>
  DEVICE void load() const {
    tile[kSlot].template load<Array<kSlot>>(a.address[kSlot], corner[kSlot], rows, columns);
  }

  template <int kSlot>
  DEVICE void store() const {
    if constexpr (Array<kSlot>::kPresent) {
      tile[kSlot].template store<Array<kSlot>>(a.address[kSlot] + corner[kSlot], rows, columns);
    }
  }

  template <int kSlot>
  DEVICE auto& cell(int row, int column) const {
    const auto& own = tile[kSlot];
    const int origin = own.template origin<Array<kSlot>>(a.address[kSlot] + corner[kSlot]);
    const int offset =
        origin + row * int(own.row_pitch) +
        column * (C::kColumnsAdjacent ? Array<kSlot>::kBytes : int(own.column_pitch));
    return *as<typename Array<kSlot>::Type>(dynamic_shared() + offset);
  }

 private:
  template <int kSlot>
  using Array = typename L::template Array<kSlot>;
};

}  // namespace cupyloss
