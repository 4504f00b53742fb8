// Divides a call into tasks. The division depends on the shapes alone, and never on the threads.
#pragma once

#include "stage.h"

namespace ipu {

constexpr Index kLeastCycles = 10'000;    // That is worth a task.
constexpr Index kBlockFloats = 24 << 10;  // A few blocks of this size fit the second-level cache.
constexpr Index kSubtotals = 48 << 10;    // The floats for a column sum. Each block has a row.

inline Index tasks_for(Index cycles) { return std::clamp<Index>(cycles / kLeastCycles, 1, 16); }

inline Index total_cycles(const std::vector<Stage>& stages) {
  Index total = 0;
  for (const Stage& stage : stages) total += stage.cycles();
  return total;
}

inline Blocks program_blocks(const Program& program) {
  const Index height = program.height, width = program.width, size = height * width;
  const Index floats =
      std::clamp<Index>(std::max(size / 4, 24'000 / program.length), 1024, 16 << 10);
  const bool is_wide = !program.needs_whole_rows && width > 4096;
  const Index columns = is_wide ? round_up(ceil_div(floats, height), 1024) : width;
  const Index most_down =
      program.sums.empty() ? height : std::clamp<Index>(kSubtotals / width, 16, 256);
  const Index rows = std::max(ceil_div(floats, columns), ceil_div(height, most_down));
  return {1, height, width, round_up(even_part(height, rows), columns > 1024 ? 1 : kStrip),
          columns};
}

// A weight's gradient is a small result of a long sum, so the tasks each take a part of the sum.
inline Index depth_parts(const Stage& stage) {
  constexpr Index kSmall = 48 << 10, kMostResult = 160 << 10, kMostSubtotals = 1 << 20;
  const Product& product = *stage.product;
  const Index size = stage.program.height * stage.program.width;
  const Index depth = product.total_depth() / product.phases.size();
  // If `a` is consecutive along the depth, its rows are cheap to divide instead.
  const bool is_along_depth = product.phases[0].a.inner().stride == 1;
  if (size > (is_along_depth ? kSmall : kMostResult) || product.a_sheets.size() >= 16) return 1;
  const Index most =
      std::min({depth / (size > kSmall ? 320 : 256), kMostSubtotals / size, Index{64}});
  return most < (size > kSmall ? 4 : 2) ? 1 : most - most % 2;
}

inline void block_product(Stage& stage) {
  constexpr Index kPanel = kPanelVectors * kLanes;
  const Product& product = *stage.product;
  const Index sheets = product.a_sheets.size(), height = product.a_rows.size();
  const Index width = stage.program.width, depth = std::max<Index>(1, product.total_depth());
  const Index tasks = tasks_for(stage.cycles());
  const auto panels = [&](Index most) {
    return round_up(even_part(width, std::max(kPanel, most / kPanel * kPanel)), kPanel);
  };

  // Tasks that share columns each pack them, so with few rows the columns are divided first.
  const bool is_whole = stage.program.needs_whole_rows;
  const bool keeps_b = stage.keeps_b = is_whole || depth * 2 * kPanel <= Multiplier::kPacked;
  Index columns = panels(keeps_b ? Multiplier::kPacked / depth : 4 * kPanel);
  const Index even_share = std::max(width * sheets / tasks, keeps_b ? 0 : 2 * kPanel);
  if (height <= 256) columns = std::min(columns, panels(even_share));
  if (is_whole || columns > width) columns = width;

  const Index down = ceil_div(tasks, sheets * ceil_div(width, columns));
  const Index most = keeps_b ? std::max<Index>(kBlockFloats / columns, 48) : 480;
  const Index rows =
      even_part(height, std::clamp<Index>(ceil_div(height, down), keeps_b ? 24 : 192, most));
  const Index vectors =
      even_part(ceil_div(columns, columns_per_vector(product.form())), kPanelVectors);
  stage.blocks = {sheets, height, width, round_up(rows, rows > 96 ? 24 : tile_height(vectors)),
                  columns};
  stage.keeps_b &= is_whole || stage.blocks.down() > 1;
}

// Gives each task the same share of every stage's rows, in whole `units`.
inline void block_chain(std::vector<Stage>& stages, Index units) {
  Index largest = 0, fewest_rows = std::numeric_limits<Index>::max();
  bool is_odd = false;
  for (const Stage& stage : stages) {
    const Index rows = stage.program.height / units;
    largest = std::max(largest, rows * stage.program.width);
    if (stage.product) fewest_rows = std::min(fewest_rows, rows), is_odd |= rows % 2;
  }
  const Index least = ceil_div(20, fewest_rows);  // A product needs some rows to run at speed.
  const Index most = std::max(least, kBlockFloats * 2 / 3 / largest);
  Index share = std::clamp(ceil_div(units, tasks_for(total_cycles(stages))), least, most);
  const Index tasks = round_up(std::max<Index>(1, units / share), 2);
  share =
      round_up(ceil_div(units, tasks), is_odd ? 2 : 1);  // A task must not divide a pair of rows.
  for (Stage& stage : stages) {
    const Index height = stage.program.height, width = stage.program.width;
    stage.blocks = {1, height, width, height / units * share, width};
  }
}

}  // namespace ipu
