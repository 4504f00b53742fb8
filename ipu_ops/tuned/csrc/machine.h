// The interpreter of programs.
//
// Each instruction handles a tile of the matrix that fits in the first-level cache. So the cost of
// interpreting is small, and every array passes through memory once, however many operations use it.
#pragma once

#include "lookahead.h"
#include "program.h"
#include "threads.h"

namespace ipu {

// One thread's registers, each of which holds a tile or points to one.
class Machine {
 public:
  Machine(const Program& program, Scratch<float>& scratch, Lookahead& lookahead)
      : program_(program), registers_(program.registers), lookahead_(lookahead) {
    const Index tile = std::max(Program::kTile, program.needs_whole_rows ? program.width : 0);
    const Index pitch = round_up(tile, kLanes) + 80;  // Or all would fall in the same cache sets.
    float* memory = scratch.reserve(pitch * program.registers);
    for (Register& r : registers_) r.own = std::exchange(memory, memory + pitch);
  }

  // `block` counts the blocks above this one. `product` holds this block of the product, if any.
  void run(Index block, Range rows, Range columns, Rows product = {}) {
    const bool is_whole = program_.needs_whole_rows || columns.size() <= Program::kTile;
    const Index width = is_whole ? columns.size() : Program::kTile;
    Index height = std::max<Index>(1, Program::kTile / width);
    if (height > 4) height -= height % 4;  // Tiles then start on a vector for most widths.
    lookahead_.pace(program_.maps * rows.size() * columns.size() / kLanes);
    block_ = block, is_narrow_ = width < kNarrow;
    for (Index i = 0; (columns_ = columns.part(i, width)).size() > 0; ++i) {
      for (Index j = 0; (rows_ = rows.part(j, height)).size() > 0; ++j) {
        if (product) product_ = {product[j * height] + i * width, product.stride};
        for (Index step = 0; step < program_.length; ++step) execute(program_.code[step]);
      }
    }
  }

 private:
  // Rows shorter than this are made consecutive, so that one loop runs over the whole tile.
  static constexpr Index kNarrow = 3 * kLanes;

  struct Value {
    Rows rows;
    Index mask;  // For a column's number. It is zero if one vector stands for the whole row.

    bool is_flat(Index width) const { return rows.stride == (width & mask); }
  };

  struct Register {
    Value value;
    float* own;
    Index offset = 0, height = 0;  // Of the repeated row that `own` holds.
    Range columns{};
  };

  void execute(const Instruction& instruction) {
    const Range columns = instruction.per_row ? Range{0, 1} : columns_;
    const Access* output = instruction.output < 0 ? nullptr : &program_.accesses[instruction.output];
    const Rows destination = output ? in_place(*output, columns) : Rows{};
    Register& target = registers_[instruction.target];
    const Index width = columns.size();
    Rows to = destination ? destination : Rows{target.own, width};
    const auto source = [&] { return registers_[instruction.a].value.rows; };

    switch (instruction.op) {
#define IPU_CASE(name, arity, expression)                                                     \
  case Op::name:                                                                              \
    map<arity>(instruction, to, width, [](Floats a, [[maybe_unused]] Floats b,                \
                                          [[maybe_unused]] Floats c) { return expression; }); \
    break;
      IPU_ELEMENTWISE(IPU_CASE)
      case Op::constant:
        return hold(target, Floats(Ints{} + int32_t(instruction.a)));
      case Op::scalar:
        program_.accesses[instruction.a].read({0, 1}, {0, 1}, target.own);
        return hold(target, splat(*target.own));
      case Op::load:
        return read(program_.accesses[instruction.a], columns, instruction.b, target);
      case Op::spread:
        return spread(source(), target);
      case Op::sum_columns:
        return program_.sums[instruction.b].add(block_, rows_, columns, source());
      case Op::product:
        if (output ? to.first == product_.first : !is_narrow_ || product_.stride == width) to = product_;
        else for (Index row = 0; row < rows_.size(); ++row) copy(to[row], product_[row], width);
        break;
      case Op::reduce_sum:
        reduce(source(), 0, to, [](Floats a, Floats b) { return a + b; });
        break;
      case Op::reduce_max:
        reduce(source(), -kInfinity, to, [](Floats a, Floats b) { return maximum(a, b); });
        break;
    }
    target.value = {to, -1};
    if (output && !destination) output->write(rows_, columns, to.first);
  }

  IPU_INLINE Rows in_place(const Access& access, Range columns) const {
    const Rows tile = access.in_place(rows_, columns);
    return tile.stride == columns.size() || columns.size() >= kNarrow ? tile : Rows{};
  }

  template <int kArity, class Fn>
  __attribute__((noinline, flatten)) void map(const Instruction& instruction, Rows to, Index width,
                                              Fn fn) const {
    const Value a = registers_[instruction.a].value;
    const Value b = kArity > 1 ? registers_[instruction.b].value : a;
    const Value c = kArity > 2 ? registers_[instruction.c].value : a;
    Index height = rows_.size();
    if (to.stride == width && a.is_flat(width) && b.is_flat(width) && c.is_flat(width)) {
      width *= std::exchange(height, 1);
    }
    const Index whole = width / kLanes * kLanes, rest = width - whole;
    Lookahead::Cursor ahead = lookahead_.take(height * whole / kLanes);
    for (Index row = 0; row < height; ++row) {
      const float *x = a.rows[row], *y = b.rows[row], *z = c.rows[row];
      float* result = to[row];
      for (Index i = 0; i < whole; i += kLanes) {
        ahead.fetch();
        store(result + i, fn(load(x + (i & a.mask)), load(y + (i & b.mask)), load(z + (i & c.mask))));
      }
      if (rest) {
        const auto last = [&](const float* from, Index mask) { return load(from + (whole & mask), rest); };
        store(result + whole, fn(last(x, a.mask), last(y, b.mask), last(z, c.mask)), rest);
      }
    }
  }

  static void hold(Register& target, Floats value) {
    store(target.own, value);
    target.value = {{target.own, 0}, 0};
  }

  void read(const Access& access, Range columns, bool is_kept, Register& target) const {
    target.value.mask = -1;
    if ((target.value.rows = in_place(access, columns))) return;
    const bool is_row = access.columns.is_line(0) && !access.buffer.is_bool;
    if (is_row && columns.size() >= kNarrow && access.rows.is_strided(rows_)) {
      target.height = 0;
      return spread({access.buffer.floats() + access.rows[rows_.begin], access.rows.inner().stride}, target);
    }
    target.value.rows = {target.own, columns.size()};
    if (is_kept && access.rows.is_strided(rows_)) {  // Such as a bias, which serves many tiles.
      const Index offset = access.rows[rows_.begin];
      const bool is_same = offset == target.offset && columns == target.columns;
      if (is_same && rows_.size() <= target.height) return;
      target.offset = offset, target.columns = columns, target.height = rows_.size();
    } else {
      target.height = 0;
    }
    access.read(rows_, columns, target.own);
  }

  // Repeats the first value of each row along that row.
  void spread(Rows values, Register& target) const {
    const bool is_full = columns_.size() < kNarrow;
    const Rows to{target.own, is_full ? columns_.size() : kLanes};
    for (Index row = 0; row < rows_.size(); ++row) fill(to[row], *values[row], to.stride);
    target.value = {to, is_full ? -1 : 0};
  }

  template <class Fn>
  __attribute__((noinline)) void reduce(Rows from, float neutral, Rows to, Fn fn) const {
    const Index width = columns_.size();
    for (Index row = 0; row < rows_.size(); ++row) {
      Floats even = splat(neutral), odd = even;
      Index i = 0;
      for (; i + 2 * kLanes <= width; i += 2 * kLanes) {
        even = fn(even, load(from[row] + i)), odd = fn(odd, load(from[row] + i + kLanes));
      }
      for (; i < width; i += kLanes) {
        const Index lanes = std::min<Index>(kLanes, width - i);
        even = fn(even, first_lanes(lanes) ? load(from[row] + i, lanes) : splat(neutral));
      }
      *to[row] = fold_lanes(fn(even, odd), fn);
    }
  }

  const Program& program_;
  std::vector<Register> registers_;
  Lookahead& lookahead_;
  Index block_ = 0;
  bool is_narrow_ = false;
  Range rows_{}, columns_{};
  Rows product_{};
};

}  // namespace ipu
