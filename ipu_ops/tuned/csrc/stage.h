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

  // Roughly, in multiplications.
  Index cost() const {
    return program.height * program.width * (4 * program.length + (product ? product->total_depth() : 0));
  }
};

// One thread's work on a stage.
class Worker {
 public:
  // `number` tells apart the stages that this thread works on by turns.
  Worker(const Stage& stage, Index number, Lookahead& lookahead)
      : stage_(stage), lookahead_(lookahead), memory_(memory(number)),
        machine_(stage.program, memory_.registers, lookahead) {
    if (stage.product) multiplier_.emplace(*stage.product, stage.keeps_b, memory_.product, lookahead);
  }

  Machine& machine() { return machine_; }
  Multiplier& multiplier() { return *multiplier_; }

  // Has the memory fetched that a block touches before, or else after, its product is complete.
  void expect(Range rows, Range columns, bool is_before) {
    const Program& program = stage_.program;
    for (Index i = 0; i < Index(program.accesses.size()); ++i) {
      if (is_before == (!multiplier_ || i == program.code[0].output)) {
        lookahead_.add(program.accesses[i].in_place(rows, columns), rows.size(), columns.size());
      }
    }
  }

  // `block` counts the blocks above this one.
  void run(Index block, Range rows, Range columns) {
    const Program& program = stage_.program;
    if (!multiplier_) return machine_.run(block, rows, columns);
    const Index height = stage_.product->a_rows.size(), output = program.code[0].output;
    for (Index row = rows.begin; row < rows.end;) {
      const Index sheet = row / height, above = sheet * height;
      const Range r{row, std::min(rows.end, above + height)};
      row = r.end;
      const Rows result = output >= 0 ? program.accesses[output].in_place(r, columns)
                                      : Rows{memory_.block.reserve(r.size() * columns.size()), columns.size()};
      multiplier_->compute(sheet, {r.begin - above, r.end - above}, columns, 0, 1, result);
      if (program.length > 1) machine_.run(block, r, columns, result);
    }
  }

 private:
  struct Memory {
    Scratch<float> registers, block;
    Multiplier::Memory product;
  };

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
