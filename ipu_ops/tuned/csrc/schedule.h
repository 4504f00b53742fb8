// Runs the stages of a call on a team of threads.
#pragma once

#include "blocking.h"

namespace ipu {

// Calls `compute()`, which must run every block of the stages, and completes their column sums.
template <class Compute>
void with_sums(std::vector<Stage>& stages, Compute compute) {
  thread_local Scratch<float> scratch;
  const auto for_sums = [&](auto fn) {
    for (Stage& stage : stages) {
      for (ColumnSum& sum : stage.program.sums) fn(sum, stage.blocks);
    }
  };
  Index room = 0;
  for_sums([&](ColumnSum& sum, const Blocks& blocks) { room += sum.room(blocks); });
  float* next = scratch.reserve(room);
  for_sums([&](ColumnSum& sum, const Blocks& blocks) {
    sum.begin(blocks, std::exchange(next, next + sum.room(blocks)));
  });
  compute();
  for_sums([](ColumnSum& sum, const Blocks& blocks) { sum.end(blocks); });
}

// Each task runs one block of every stage, while it has the next block's memory fetched.
inline void run_blocks(const Team& team, std::vector<Stage>& stages) {
  const Stage& first = stages.front();
  const Index count = first.blocks.count(), down = first.blocks.down(), across = count / down;
  const Index cycles = total_cycles(stages);
  // A product stays with the columns that it has packed. Otherwise the tasks follow the memory.
  const auto place = [&](Index task) {
    return first.product ? std::pair(task % down, task / down)
                         : std::pair(task / across, task % across);
  };
  team.run(count, [&](Job::Tasks& tasks) {
    Lookahead lookahead;
    std::deque<Worker> workers;
    for (const Stage& stage : stages) workers.emplace_back(stage, workers.size(), lookahead);
    const auto expect = [&](Index task) {
      const auto [i, j] = place(task);
      for (size_t s = 0; s < stages.size(); ++s) {
        workers[s].expect(stages[s].blocks.rows(i), stages[s].blocks.columns(j));
      }
    };
    const auto expect_factors = [&](Index task) {
      const auto [i, j] = place(task);
      const auto [previous_i, previous_j] = place(task - 1);
      const Index per_sheet = first.blocks.per_sheet();
      const bool is_packed =
          first.keeps_b && j == previous_j && i / per_sheet == previous_i / per_sheet;
      if (!is_packed) workers[0].multiplier().expect_b(i / per_sheet, first.blocks.columns(j));
      if (j == 0) workers[0].multiplier().expect_a(i / per_sheet, first.blocks.rows(i % per_sheet));
    };
    Index expected = -1;
    do {
      const Index task = tasks.current();
      lookahead.begin(cycles / count);
      if (task != std::exchange(expected, task + 1) && first.product) expect(task);
      if (tasks.has_next()) expect(task + 1);
      if (tasks.has_next() && first.product) expect_factors(task + 1);
      const auto [i, j] = place(task);
      for (size_t s = 0; s < stages.size(); ++s) {
        workers[s].run(i, stages[s].blocks.rows(i), stages[s].blocks.columns(j));
      }
    } while (tasks.advance());
  });
}

// Computes the parts of the product's sum side by side, then adds them and runs the program.
inline void run_in_parts(const Team& team, const Stage& stage, Index parts) {
  thread_local Scratch<float> scratch;
  const Blocks& blocks = stage.blocks;
  const Index width = blocks.width, height = stage.product->a_rows.size();
  const Index size = round_up(blocks.height * width, 16);
  const Rows total{scratch.reserve(parts * size), width};
  // With many threads the rows are divided too, which changes no sum.
  const Index sums = blocks.height / height * parts;
  const Index band = round_up(ceil_div(height, ceil_div(team.size(), sums)), 24);
  team.run(sums * ceil_div(height, band), [&](Job::Tasks& tasks) {
    Lookahead lookahead;
    Worker worker(stage, 0, lookahead);
    do {
      const Index sheet = tasks.current() % sums / parts, part = tasks.current() % parts;
      const Range rows = Range{0, height}.part(tasks.current() / sums, band);
      const Rows result{total[sheet * height + rows.begin] + part * size, width};
      worker.multiplier().compute(sheet, rows, {0, width}, part, parts, result);
    } while (tasks.advance());
  });
  team.run(blocks.count(), [&](Job::Tasks& tasks) {
    Lookahead lookahead;
    Worker worker(stage, 0, lookahead);
    do {
      const Index down = tasks.current() % blocks.down();
      const Range rows = blocks.rows(down);
      const Range columns = blocks.columns(tasks.current() / blocks.down());
      const Rows result = worker.place_of_product(rows, columns);
      for (Index row = rows.begin; row < rows.end; ++row) {
        float* sum = result[row - rows.begin];
        fill(sum, 0, columns.size());
        add_rows(sum, {total[row] + columns.begin, size}, parts, columns.size());
      }
      worker.machine().run(down, rows, columns, result);
    } while (tasks.advance());
  });
}

// If there are several stages, their rows divide into `units` that do not depend on each other.
inline void run_stages(const Team& team, std::vector<Stage>& stages, Index units) {
  Stage& first = stages.front();
  const Index parts = stages.size() == 1 && first.product ? depth_parts(first) : 1;
  if (stages.size() > 1) {
    block_chain(stages, units);
  } else if (first.product && parts == 1) {
    block_product(first);
  } else {
    first.blocks = program_blocks(first.program), first.keeps_b = false;
  }
  with_sums(stages,
            [&] { parts > 1 ? run_in_parts(team, first, parts) : run_blocks(team, stages); });
}

}  // namespace ipu
