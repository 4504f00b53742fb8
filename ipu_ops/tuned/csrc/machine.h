// The interpreter of programs.
//
// It takes a block a tile at a time, and each tile stays in the cache while all the instructions
// run. So every array passes through memory once, however many operations use it.
#pragma once

#include "program.h"
#include "strips.h"
#include "threads.h"

namespace ipu {

// One thread's registers, each of which holds a tile or points to one.
class Machine {
 public:
  Machine(const Program& program, Scratch<float>& scratch, Lookahead& lookahead)
      : program_(program), registers_(program.registers), lookahead_(lookahead) {
    const Index tile = std::max(kStrip * kWidest, program.needs_whole_rows ? program.width : 0);
    const Index pitch = round_up(tile, kLanes) + 144;  // Or all would fall in the same cache sets.
    float* memory = scratch.reserve(pitch * program.registers);
    for (Register& r : registers_) r.own = std::exchange(memory, memory + pitch);
    for (Index step = 0; step < program.prologue; ++step) execute(program.code[step]);
  }

  // `block` counts the blocks above this one. `product` holds this block of the product, if any.
  void run(Index block, Range rows, Range columns, Rows product = {}) {
    const Index most = rows.size() >= kStrip ? kWidest : kTile;
    const Index width = program_.needs_whole_rows ? columns.size() : std::min(columns.size(), most);
    const Index strips = std::max<Index>(1, kTile / std::max<Index>(width, kLanes) / kStrip);
    const Index height = width <= kWidest ? strips * kStrip : 1;
    block_ = block;
    for (Index j = 0; (rows_ = rows.part(j, height)).size() > 0; ++j) {
      for (Index i = 0; (columns_ = columns.part(i, width)).size() > 0; ++i) {
        if (product) product_ = {product[j * height] + i * width, product.stride};
        for (Index step = program_.prologue; step < program_.length; ++step) {
          execute(program_.code[step]);
        }
      }
    }
  }

 private:
  static constexpr Index kTile = 4096;    // The floats of a tile, unless its rows are very long.
  static constexpr Index kWidest = 1024;  // A tile of longer rows has only one.

  struct Register {
    Place place;
    float* own;
  };

  void execute(const Instruction& instruction) {
    const Range columns = instruction.per_row ? Range{0, 1} : columns_;
    const Access* output =
        instruction.output < 0 ? nullptr : &program_.accesses[instruction.output];
    const Rows destination = output ? output->in_place(rows_, columns) : Rows{};
    Register& target = registers_[instruction.target];
    const Rows to = destination ? destination : Rows{target.own, columns.size()};
    const auto place = [&](Index number) {
      return number < 0 ? Place{} : registers_[number].place;
    };

    switch (instruction.op) {
      case Op::constant: return hold(target, Floats(Ints{} + int32_t(instruction.a))[0]);
      case Op::scalar:
        program_.accesses[instruction.a].read({0, 1}, {0, 1}, target.own);
        return hold(target, *target.own);
      case Op::load: return read(program_.accesses[instruction.a], columns, target);
      case Op::spread: return spread(place(instruction.a).rows(), target);
      case Op::product:  // If it is an output, it is in place already.
        target.place = Place::of(product_);
        return;
      case Op::sum_columns:
        return program_.sums[instruction.b].add(block_, rows_, columns,
                                                place(instruction.a).rows());
      case Op::reduce_sum:
        reduce(place(instruction.a).rows(), 0, to, [](Floats a, Floats b) { return a + b; });
        target.place = Place::of(to);
        return;
      case Op::reduce_max:
        reduce(place(instruction.a).rows(), -kInfinity, to,
               [](Floats a, Floats b) { return maximum(a, b); });
        target.place = Place::of(to);
        return;
      default:
        const Place results[] = {{}, {target.own, 0, 0, true}, Place::of(to)};
        const Place& result = results[Index(instruction.kept)];
        strips_.add(instruction.op, instruction.held, place(instruction.a), place(instruction.b),
                    place(instruction.c), result);
        target.place = result;
        if (output && !destination) unwritten_.emplace_back(output, to.first);
        if (!instruction.is_last) return;
        strips_.run(rows_.size(), columns.size(), lookahead_);
        for (const auto [access, tile] : unwritten_) access->write(rows_, columns, tile);
        unwritten_.clear();
    }
  }

  static void hold(Register& target, float value) {
    store(target.own, splat(value));
    target.place = {target.own, 0, 0};
  }

  void read(const Access& access, Range columns, Register& target) const {
    const Walk& rows = access.rows;
    if (const Rows tile = access.in_place(rows_, columns)) {
      target.place = Place::of(tile);
    } else if (access.columns.is_line(0) && !access.buffer.is_bool && rows.is_strided(rows_)) {
      spread({access.buffer.floats() + rows[rows_.begin], rows.inner().stride}, target);
    } else {
      access.read(rows_, columns, target.own);
      target.place = Place::of({target.own, columns.size()});
    }
  }

  // Repeats the first value of each row along that row.
  void spread(Rows values, Register& target) const {
    for (Index row = 0; row < rows_.size(); ++row) {
      store(target.own + row * kLanes, splat(*values[row]));
    }
    target.place = {target.own, kLanes, 0};
  }

  template <class Fn>
  __attribute__((noinline)) void reduce(Rows from, float neutral, Rows to, Fn fn) const {
    const Index width = columns_.size();
    for (Index row = 0; row < rows_.size(); ++row) {
      Floats sums[4] = {splat(neutral), splat(neutral), splat(neutral), splat(neutral)};
      Index i = 0;
      for (; i + 4 * kLanes <= width; i += 4 * kLanes) {
        IPU_UNROLL
        for (int v = 0; v < 4; ++v) sums[v] = fn(sums[v], load(from[row] + i + v * kLanes));
      }
      Floats sum = fn(fn(sums[0], sums[1]), fn(sums[2], sums[3]));
      for (; i < width; i += kLanes) {
        const Index lanes = std::min<Index>(kLanes, width - i);
        sum = fn(sum, first_lanes(lanes) ? load(from[row] + i, lanes) : splat(neutral));
      }
      *to[row] = fold_lanes(sum, fn);
    }
  }

  const Program& program_;
  std::vector<Register> registers_;
  Lookahead& lookahead_;
  Strips strips_;
  std::vector<std::pair<const Access*, const float*>> unwritten_;  // Results to be scattered.
  Index block_ = 0;
  Range rows_{}, columns_{};
  Rows product_{};
};

}  // namespace ipu
