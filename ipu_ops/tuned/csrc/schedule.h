// Divides a call into tasks. The division depends on the shapes alone, and never on the threads.
#pragma once

#include <tuple>

#include "machine.h"
#include "product.h"

namespace ipu {

// Runs `program` on each block. `source(rows, columns)` gives the block of the product before it.
template <class Source>
void run_program(const Team& team, Program& program, Source source) {
  constexpr Index kMostDown = 256;
  const Index size = program.height * program.width;
  // A small matrix is still shared, if it takes long enough.
  const Index kTaskFloats = std::clamp<Index>(std::max(size / 4, 24'000 / program.length), 1024, 16 << 10);
  const Index height = program.height, width = program.width;
  const bool is_wide = !program.needs_whole_rows && width > 4 * Program::kTile;
  const Index columns = !is_wide ? width : std::max(Program::kTile, kTaskFloats / height / 1024 * 1024);
  const Index rows = std::max(ceil_div(kTaskFloats, columns), ceil_div(height, kMostDown));
  const Blocks blocks{1, height, width, round_up(even_part(height, rows), 4), columns};
  program.over(blocks, [&] {
    team.run(blocks.count(), [&](Job::Tasks& tasks) {
      Machine machine(program);
      const Index across = blocks.count() / blocks.down();
      do {
        const Index down = tasks.current() / across;
        const Range r = blocks.rows(down), c = blocks.columns(tasks.current() % across);
        machine.run(down, r, c, source(r, c));
      } while (tasks.advance());
    });
  });
}

// A weight's gradient is a small result of a long sum, so the tasks each take a part of the sum.
inline Index depth_parts(const Product& product, const Program& program) {
  constexpr Index kMostResult = 48 << 10, kMostSubtotals = 512 << 10, kLeastDepth = 256;
  const Index size = program.height * program.width;
  const Index depth = product.total_depth() / product.phases.size();
  if (size > kMostResult || product.a_sheets.size() >= 16) return 1;
  const Index most = std::min({depth / kLeastDepth, kMostSubtotals / size, Index{64}});
  return most < 2 ? 1 : most - most % 2;
}

inline void run_in_parts(const Team& team, const Product& product, Program& program, Index parts) {
  thread_local Scratch<float> scratch;
  const Index width = program.width, height = product.a_rows.size();
  const Index size = round_up(program.height * width, 16);
  float* subtotals = scratch.reserve(parts * size);
  team.run(product.a_sheets.size() * parts, [&](Job::Tasks& tasks) {
    Multiplier multiplier(product, false);
    do {
      const Index sheet = tasks.current() / parts, part = tasks.current() % parts;
      float* result = subtotals + part * size + sheet * height * width;
      multiplier.compute(sheet, {0, height}, {0, width}, part, parts, {result, width});
    } while (tasks.advance());
  });
  run_program(team, program, [&](Range rows, Range columns) {
    const auto add_up = [&](float* first, Index count) {
      for (Index i = 0; i < count; i += kLanes) {
        const Index lanes = std::min<Index>(kLanes, count - i);
        Floats sum{};
        for (Index part = 0; part < parts; ++part) sum += load(first + part * size + i, lanes);
        store(first + i, sum, lanes);
      }
    };
    float* first = subtotals + rows.begin * width + columns.begin;
    for (Index row = 0; row < rows.size(); ++row) add_up(first + row * width, columns.size());
    return Rows{first, width};
  });
}

struct Blocking {
  Blocks blocks;
  bool keeps_b;
};

inline Blocking choose_blocks(const Product& product, const Program& program) {
  constexpr Index kPanel = kPanelVectors * kLanes, kBlockFloats = 24 << 10, kEnoughTasks = 16;
  constexpr Index kLeastWork = 256 << 10;  // Multiplications that are worth a task.
  const Index sheets = product.a_sheets.size(), height = product.a_rows.size();
  const Index width = program.width, depth = std::max<Index>(1, product.total_depth());
  const Index tasks = std::clamp<Index>(sheets * height * width * depth / kLeastWork, 1, kEnoughTasks);
  const auto panels = [&](Index most) {
    return round_up(even_part(width, std::max(kPanel, most / kPanel * kPanel)), kPanel);
  };

  // Tasks that share columns each pack them, so the columns are divided first while the rows are few.
  const bool keeps_b = program.needs_whole_rows || depth * 2 * kPanel <= Multiplier::kPacked;
  Index columns = panels(keeps_b ? Multiplier::kPacked / depth : 4 * kPanel);
  if (height <= 256 || !keeps_b) columns = std::min(columns, panels(width * sheets / tasks));
  if (program.needs_whole_rows || columns > width) columns = width;

  const Index down = ceil_div(tasks, sheets * ceil_div(width, columns));
  const Index most = keeps_b ? std::max<Index>(kBlockFloats / columns, 48) : 480;
  const Index least = keeps_b ? 24 : 120;
  const Index rows = even_part(height, std::clamp(ceil_div(height, down), least, most));
  const Index tile = rows > 240 ? 120 : tile_height(even_part(ceil_div(columns, columns_per_vector(product.form())), kPanelVectors));
  return {{sheets, height, width, round_up(rows, tile), columns}, keeps_b};
}

// Runs `program` on each block of `product`, while the block is still in the cache.
inline void run_product(const Team& team, const Product& product, Program& program) {
  if (const Index parts = depth_parts(product, program); parts > 1) {
    return run_in_parts(team, product, program, parts);
  }
  const Blocking blocking = choose_blocks(product, program);
  const Blocks& blocks = blocking.blocks;
  const Index output = program.code[0].output;  // The first instruction reads the product.
  const auto block = [&](Index task) {
    const Index down = task % blocks.down();
    return std::tuple(down, down / blocks.per_sheet(), blocks.rows(down), blocks.columns(task / blocks.down()));
  };
  program.over(blocks, [&] {
    team.run(blocks.count(), [&](Job::Tasks& tasks) {
      thread_local Scratch<float> scratch;
      Multiplier multiplier(product, blocking.keeps_b);
      Machine machine(program);
      do {
        const auto [down, sheet, r, c] = block(tasks.current());
        multiplier.lookahead.clear();
        for (Index i = 0; i < Index(program.accesses.size()); ++i) {
          if (i != output) multiplier.lookahead.add(program.accesses[i].in_place(r, c), r.size(), c.size());
        }
        if (tasks.current() + 1 < blocks.count()) {
          const auto [_, next_sheet, next_r, next_c] = block(tasks.current() + 1);
          if (next_sheet != sheet || !(next_c == c) || !blocking.keeps_b) multiplier.expect(next_sheet, next_c);
          if (output >= 0) multiplier.lookahead.add(program.accesses[output].in_place(next_r, next_c), next_r.size(), next_c.size());
        }
        const Rows result = output >= 0 ? program.accesses[output].in_place(r, c)
                                        : Rows{scratch.reserve(r.size() * c.size()), c.size()};
        const Index above = sheet * blocks.height;
        multiplier.compute(sheet, {r.begin - above, r.end - above}, c, 0, 1, result);
        if (program.length > 1) machine.run(down, r, c, result);
      } while (tasks.advance());
    });
  });
}

}  // namespace ipu
