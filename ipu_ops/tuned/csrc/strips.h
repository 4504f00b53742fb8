// Runs consecutive elementwise instructions over a tile, a strip of a few vectors at a time.
//
// The latest result stays in the processor's registers, so most values are never stored. That
// matters, because storing a vector takes four times as long as adding two.
#pragma once

#include "instructions.h"
#include "lookahead.h"

namespace ipu {

constexpr int kStrip = 8;  // The most vectors in a strip.

// Where the vectors of a tile are.
struct Place {
  float* first;
  Index stride;  // From row to row.
  Index mask;    // For a column's number. It is zero if one vector stands for the whole row.
  bool is_strip = false;  // Whether it has room for just the current strip.

  static Place of(Rows rows) { return {rows.first, rows.stride, -1}; }
  Rows rows() const { return {first, stride}; }
  bool is_flat(Index width) const { return stride == (width & mask); }
};

class Strips {
 public:
  // `held` says which operand is the previous result, or is -1. A `result` may have no place.
  IPU_INLINE void add(Op op, Index held, const Place& a, const Place& b, const Place& c,
                      const Place& result) {
    steps_.push_back(
        {3 * Index(op) + std::max<Index>(held, 0), held < 0, {{a}, {b}, {c}, {result}}});
  }

  // Runs the instructions that were added, and forgets them.
  void run(Index height, Index width, Lookahead& lookahead) {
    if (steps_.empty()) return;
    const auto is_flat = [&](const Step& step) {
      return std::all_of(step.places, step.places + 4,
                         [&](const Place& p) { return p.is_flat(width); });
    };
    if (std::all_of(steps_.begin(), steps_.end(), is_flat)) width *= std::exchange(height, 1);

    // Strips run down the columns while there are enough rows, and then along each row.
    Index row = 0;
    if (height >= kStrip / 2) {
      set_spacing([](const Place& place) { return place.stride; });
      for (; row + kStrip <= height; row += kStrip) run_down<kStrip>(row, width, lookahead);
      for (; row + kStrip / 2 <= height; row += kStrip / 2) {
        run_down<kStrip / 2>(row, width, lookahead);
      }
    }
    if (row < height) set_spacing([](const Place& place) { return kLanes & place.mask; });
    for (; row < height; ++row) {
      Index column = 0;
      const auto has = [&](Index vectors) { return column + vectors * kLanes <= width; };
      for (; has(kStrip); column += kStrip * kLanes) {
        run_strip<kStrip, true>(row, column, kLanes, lookahead);
      }
      for (; has(kStrip / 2); column += kStrip / 2 * kLanes) {
        run_strip<kStrip / 2, false>(row, column, kLanes, lookahead);
      }
      for (; column < width; column += kLanes) {
        run_strip<1, false>(row, column, std::min<Index>(kLanes, width - column), lookahead);
      }
    }
    steps_.clear();
  }

 private:
  struct Spaced : Place {
    Index spacing = 0;  // From one vector of a strip to the next.
  };

  struct Step {
    Index variant;  // Three for each operation: which of its operands is held.
    bool loads_first;
    Spaced places[4];  // The operands and the result.
  };

  template <class Fn>
  void set_spacing(Fn spacing) {
    for (Step& step : steps_) {
      for (Spaced& place : step.places) place.spacing = place.is_strip ? kLanes : spacing(place);
    }
  }

  template <int kVectors>
  void run_down(Index row, Index width, Lookahead& lookahead) const {
    Index column = 0;
    if constexpr (kVectors == kStrip) {
      for (; column + kLanes <= width; column += kLanes) {
        run_strip<kVectors, true>(row, column, kLanes, lookahead);
      }
    }
    for (; column < width; column += kLanes) {
      run_strip<kVectors, false>(row, column, std::min<Index>(kLanes, width - column), lookahead);
    }
  }

  template <int kVectors, bool kIsWhole>
  __attribute__((noinline, flatten)) void run_strip(Index row, Index column, Index lanes,
                                                    Lookahead& lookahead) const {
    lookahead.fetch(steps_.size() * kVectors * 3 / 2);
    const auto start = [=](const Place& p) { return p.first + row * p.stride + (column & p.mask); };
    // Returns a function that gives the strip's vectors, one after the other.
    const auto reader = [=](const Spaced& place) {
      return [=, next = start(place), spacing = place.spacing]() mutable {
        const float* from = std::exchange(next, next + spacing);
        return kIsWhole ? load(from) : load(from, lanes);
      };
    };

    Floats held[kVectors] = {};
    for (const Step& step : steps_) {
      if (step.loads_first) {
        auto a = reader(step.places[0]);
        IPU_UNROLL
        for (Floats& x : held) x = a();
      }
      const auto apply = [&](auto arity, auto position, auto fn) {
        if constexpr (position < arity) {
          auto a = reader(step.places[0]), b = reader(step.places[1]), c = reader(step.places[2]);
          IPU_UNROLL
          for (Floats& x : held) {
            x = fn(position == 0 ? x : a(), position == 1 || arity < 2 ? x : b(),
                   position == 2 || arity < 3 ? x : c());
          }
        }
      };
      switch (step.variant) {
#define IPU_VARIANT(name, arity, expression, position)                                   \
  case 3 * Index(Op::name) + position:                                                   \
    apply(std::integral_constant<int, arity>{}, std::integral_constant<int, position>{}, \
          [](Floats a, [[maybe_unused]] Floats b, [[maybe_unused]] Floats c) {           \
            return expression;                                                           \
          });                                                                            \
    break;
#define IPU_VARIANTS(...) \
  IPU_VARIANT(__VA_ARGS__, 0) IPU_VARIANT(__VA_ARGS__, 1) IPU_VARIANT(__VA_ARGS__, 2)
        IPU_ELEMENTWISE(IPU_VARIANTS)
      }
      if (const Spaced& result = step.places[3]; result.first) {
        float* to = start(result);
        const Index spacing = result.spacing;
        IPU_UNROLL
        for (Floats x : held) kIsWhole ? store(to, x) : store(to, x, lanes), to += spacing;
      }
    }
  }

  std::vector<Step> steps_;
};

}  // namespace ipu
