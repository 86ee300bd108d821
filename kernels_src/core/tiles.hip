// A block's view of the tiles of a loss's operands, shared by the two skeletons that use tiles.
// Config::kByRows has a bit for each slot, set if that operand's runs are rows.
#pragma once

#include "core/loss.hip"
#include "core/tile.hip"

namespace cupyloss {

template <class C>
struct Tiles {
  using L = Loss<C>;
  using Arguments = typename L::Arguments;

  const TileGeometry (&geometry)[L::kSlots];
  const Arguments& a;
  Offsets<L::kSlots> corner;
  int rows, columns;

  // One row and column, as its place in each operand's tile. A loop that moves it along has an
  // addition for each element, where working out the place takes several multiplications.
  struct Cursor {
    int place[L::kSlots];
  };

  template <int kSlot>
  DEVICE void load() const {
    of<kSlot>().load();
  }

  template <int kSlot>
  DEVICE void store() const {
    if constexpr (Array<kSlot>::kPresent) of<kSlot>().store();
  }

  DEVICE Cursor cursor(int row, int column) const {
    Cursor at{};
    for_each_present([&](auto slot) {
      at.place[decltype(slot)::kValue] = keep(of<decltype(slot)::kValue>().place(row, column));
    });
    return at;
  }

  DEVICE Cursor moved(Cursor at, int down, int across) const {
    for_each_present([&](auto slot) {
      constexpr int kSlot = decltype(slot)::kValue;
      at.place[kSlot] += TileOf<kSlot>::distance(geometry[kSlot], down, across);
    });
    return at;
  }

  template <int kSlot>
  DEVICE static auto& cell(const Cursor& at) {
    return *as<typename Array<kSlot>::Type>(dynamic_shared() + at.place[kSlot]);
  }

 private:
  template <int kSlot>
  using Array = typename L::template Array<kSlot>;

  template <int kSlot>
  using TileOf = Tile<Array<kSlot>, (C::kByRows >> kSlot & 1)>;

  // Calls `body(Constant<slot>)` for each operand that is present. The compiler would drop the code
  // for an absent one, but only after spending time on it.
  template <class Body>
  DEVICE static void for_each_present(const Body& body) {
    static_for<L::kSlots>([&](auto slot) {
      if constexpr (Array<decltype(slot)::kValue>::kPresent) body(slot);
    });
  }

  template <int kSlot>
  DEVICE TileOf<kSlot> of() const {
    return {geometry[kSlot], a.address[kSlot], corner[kSlot], rows, columns};
  }
};

}  // namespace cupyloss
