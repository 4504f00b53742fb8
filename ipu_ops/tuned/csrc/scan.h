// Runs all the steps of a recurrent layer in one call. See `scans.py`.
//
// The rows of a batch never meet, so each task takes some rows through every step. The threads then
// need not wait for one another, and each packs the weights only once.
#pragma once

#include "stage.h"

namespace ipu {

struct Scan {
  // A buffer of a step's stages. In a stacked array, it moves on by `stride` with each step.
  struct Slot {
    Buffer first;
    Index stride;

    explicit Slot(Plan& plan) : first(plan.buffer()), stride(plan.word()) {}

    Buffer at(Index step) const {
      return {static_cast<char*>(first.data) + step * stride * (first.is_bool ? 1 : 4),
              first.is_bool};
    }
  };

  Index length, direction, rows;
  std::vector<Slot> slots;
  Index stages;
  const Index* words;  // Of the stages. A product has one to itself.

  explicit Scan(Plan& plan)
      : length(plan.word()),
        direction(plan.word()),
        rows(plan.word()),
        slots(plan.list<Slot>()),
        stages(plan.word()),
        words(plan.array<Index>(0)) {}
};

// Runs the steps of a scan on one thread.
class Stepper {
 public:
  explicit Stepper(const Scan& scan)
      : scan_(scan), buffers_(scan.slots.size()), stages_(scan.stages), workers_(scan.stages) {}

  void run(Range rows) {
    Index step = scan_.direction > 0 ? 0 : scan_.length - 1, cycles = 0;
    for (Index left = scan_.length; left > 0; --left, step += scan_.direction) {
      for (size_t i = 0; i < buffers_.size(); ++i) buffers_[i] = scan_.slots[i].at(step);
      Plan plan(scan_.words, buffers_);
      lookahead_.begin(std::exchange(cycles, 0));
      if (left > 1) expect(step + scan_.direction, rows);
      for (Index i = 0; i < scan_.stages; ++i) {
        Stage& stage = stages_[i].emplace(plan);
        // A product's worker keeps the weights packed. Another's would keep the last step's values.
        if (!stage.product || !workers_[i]) workers_[i].emplace(stage, i, lookahead_);
        if (stage.product) stage.product->is_repeated = true;
        cycles += stage.cycles(rows.size() * stage.program.width);
        workers_[i]->run(0, rows, {0, stage.program.width});
      }
    }
  }

 private:
  // Has the rows fetched that a step will read and write in the stacked arrays.
  void expect(Index step, Range rows) {
    for (const Scan::Slot& slot : scan_.slots) {
      const Index width = slot.first.is_bool ? 0 : slot.stride / scan_.rows;
      if (width) {
        lookahead_.add({slot.at(step).floats() + rows.begin * width, width}, rows.size(), width);
      }
    }
  }

  const Scan& scan_;
  std::vector<Buffer> buffers_;
  Lookahead lookahead_;
  std::vector<std::optional<Stage>> stages_;  // Read again for each step, with its buffers.
  std::vector<std::optional<Worker>> workers_;
};

// A row's results do not depend on which others share its task, so the threads can set the tasks.
inline void run_scan(const Team& team, const Scan& scan) {
  constexpr Index kLeastRows = 4, kMostRows = 48;
  const Index tasks = round_up(ceil_div(scan.rows, kMostRows), team.size());
  const Index rows = std::max(kLeastRows, round_up(ceil_div(scan.rows, tasks), 2));
  team.run(ceil_div(scan.rows, rows), [&](Job::Tasks& tasks) {
    Stepper stepper(scan);
    do stepper.run(Range{0, scan.rows}.part(tasks.current(), rows));
    while (tasks.advance());
  });
}

}  // namespace ipu
