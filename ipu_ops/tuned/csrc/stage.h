// One pass over a matrix: a product, if there is one, and a program on each block of the result.
#pragma once

#include <deque>
#include <optional>

#include "machine.h"
#include "multiplier.h"

namespace ipu {

struct Stage {
  Program program;
  std::optional<Product> product;
  Blocks blocks{};
  bool keeps_b = true;

  explicit Stage(Plan& plan) : program(plan) {
    if (program.has_product()) product.emplace(plan);
  }

  // An estimate, for the whole matrix or for so many of its elements.
  Index cycles() const { return cycles(program.height * program.width); }
  Index cycles(Index elements) const {
    const Index depth = product ? product->total_depth() / product->phases.size() : 0;
    return elements * (3 * program.length + depth) / (2 * kLanes);
  }
};

// One thread's work on a stage.
class Worker {
 public:
  // `number` tells apart the stages that this thread works on by turns.
  Worker(const Stage& stage, Index number, Lookahead& lookahead)
      : stage_(stage),
        lookahead_(lookahead),
        memory_(memory(number)),
        machine_(stage.program, memory_.registers, lookahead) {
    if (stage.product) {
      multiplier_.emplace(*stage.product, stage.keeps_b, memory_.product, lookahead);
    }
  }

  Machine& machine() { return machine_; }
  Multiplier& multiplier() { return *multiplier_; }

  // Has the memory fetched that the program uses for a block.
  void expect(Range rows, Range columns) {
    for (const Access& access : stage_.program.accesses) {
      lookahead_.add(access.in_place(rows, columns), rows.size(), columns.size());
    }
  }

  Rows place_of_product(Range rows, Range columns) {
    const Index output = stage_.program.first().output;
    if (output >= 0) return stage_.program.accesses[output].in_place(rows, columns);
    return {memory_.block.reserve(rows.size() * columns.size()), columns.size()};
  }

  // `block` counts the blocks above this one.
  void run(Index block, Range rows, Range columns) {
    const Program& program = stage_.program;
    if (!multiplier_) return run_program(block, rows, columns);
    const Index height = stage_.product->a_rows.size();
    for (Index row = rows.begin; row < rows.end;) {
      const Index sheet = row / height, above = sheet * height;
      const Range r{row, std::min(rows.end, above + height)};
      row = r.end;
      const Rows result = place_of_product(r, columns);
      multiplier_->compute(sheet, {r.begin - above, r.end - above}, columns, 0, 1, result);
      if (program.length > 1) machine_.run(block, r, columns, result);
    }
  }

 private:
  struct Memory {
    Scratch<float> registers, block;
    Multiplier::Memory product;
  };

  // Takes a large block in pieces, to fetch each during the one before.
  void run_program(Index block, Range rows, Range columns) {
    constexpr Index kPiece = 16 << 10;
    if (rows.size() * columns.size() <= 2 * kPiece) return machine_.run(block, rows, columns);
    const Index height =
        round_up(ceil_div(kPiece, columns.size()), columns.size() > 1024 ? 1 : kStrip);
    for (Index i = 0; i * height < rows.size(); ++i) {
      if (const Range next = rows.part(i + 1, height); next.size() > 0) {
        lookahead_.begin(stage_.cycles(height * columns.size()));
        expect(next, columns);
      }
      machine_.run(block, rows.part(i, height), columns);
    }
  }

  static Memory& memory(Index number) {
    thread_local std::deque<Memory> all;
    all.resize(std::max<size_t>(all.size(), number + 1));
    return all[number];
  }

  const Stage& stage_;
  Lookahead& lookahead_;
  Memory& memory_;
  Machine machine_;
  std::optional<Multiplier> multiplier_;
};

}  // namespace ipu
