// Matrix products and convolutions, which are all the same sum over different offsets.
//
//   result[sheet, row, column] = sum over k of a[sheet, row, k] b[sheet, k, column]
//
// `products.py` and `convolutions.py` say what the indices are in each case.
#pragma once

#include "operands.h"
#include "tiles.h"

namespace ipu {

struct Product {
  // The depth of one class of rows. Only a convolution with a dilated input has several classes.
  struct Phase {
    Walk a, b;

    explicit Phase(Plan& plan) : a(plan), b(plan) {}
  };

  const float *a, *b;
  bool is_by_column;
  PaddedImages images;  // If they exist, the offsets of `a` are offsets into them.
  Walk a_sheets, b_sheets, a_rows;
  const Index* periods;  // For each loop of `a_rows`, how many phases pass between two strides.
  Walk b_columns;
  std::vector<Phase> phases;
  bool is_repeated = false;  // Whether each thread multiplies new values of its rows by `b` again.

  explicit Product(Plan& plan)
      : a(plan.buffer().floats()),
        b(plan.buffer().floats()),
        is_by_column(plan.word()),
        images(plan),
        a_sheets(plan),
        b_sheets(plan),
        a_rows(plan),
        periods(plan.array<Index>(a_rows.rank)),
        b_columns(plan),
        phases(plan.list<Phase>()) {}

  Index total_depth() const {
    Index total = 0;
    for (const Phase& phase : phases) total += phase.a.size();
    return total;
  }

  Lanes form() const {
    if (is_by_column) return Lanes::kByColumn;
    const Index width = b_columns.size();
    const bool wastes_lanes = round_up(width, kLanes) - width >= kLanes / 2 && width < 6 * kLanes;
    if (width > kLanes && !wastes_lanes) return Lanes::kOne;
    const auto has_pairs = [](const Walk& walk) {
      return walk.size() == 0 || (walk.inner().stride == 1 && walk.inner().count % 2 == 0);
    };
    const auto is_paired = [&](const Phase& phase) { return has_pairs(phase.a); };
    if (std::all_of(phases.begin(), phases.end(), is_paired)) return Lanes::kDepthPairs;
    return phases.size() == 1 && has_pairs(a_rows) ? Lanes::kRowPairs : Lanes::kOne;
  }

  Index inner_period() const { return periods[a_rows.rank - 1]; }

  // Calls `fn(position in rows, offset in a, count)` for each run of a phase's rows. They are
  // `inner_period()` apart in the result, and one inner stride apart in `a`.
  template <class Fn>
  void for_lines(Range rows, Index wanted, Fn fn) const {
    if (phases.size() == 1) return a_rows.for_lines(rows, fn);
    const Index last = a_rows.rank - 1, period = periods[last];
    const auto [length, stride] = a_rows.inner();
    for (Index line = rows.begin / length; line * length < rows.end; ++line) {
      Index offset = a_rows.start, rest = line, phase = wanted / period;
      bool is_wanted = true;
      for (Index i = last - 1; i >= 0; phase /= periods[i], rest /= a_rows.loops[i--].count) {
        const Index position = rest % a_rows.loops[i].count;
        is_wanted &= position % periods[i] == phase % periods[i];
        offset += position / periods[i] * a_rows.loops[i].stride;
      }
      if (!is_wanted) continue;
      const Index first = line * length + wanted % period,
                  end = std::min(rows.end, (line + 1) * length);
      const Index skipped = first < rows.begin ? ceil_div(rows.begin - first, period) : 0;
      const Index position = first + skipped * period;
      if (position < end) {
        fn(position - rows.begin, offset + skipped * stride, ceil_div(end - position, period));
      }
    }
  }
};

}  // namespace ipu
