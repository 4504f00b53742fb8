// An interpreter for elementwise operations and reductions over a matrix.
//
// Each instruction handles a tile of the matrix that fits in the first-level cache. So the cost of
// interpreting is small, and every array passes through memory once, however many operations use it.
#pragma once

#include "functions.h"
#include "plan.h"
#include "threads.h"

namespace ipu {

// The elementwise operations, under the names of JAX's primitives where they have one.
#define IPU_ELEMENTWISE(X)                                     \
  X(copy, 1, a)                                                \
  X(neg, 1, -a)                                                \
  X(abs, 1, magnitude(a))                                      \
  X(sign, 1, a > 0 ? splat(1) : a < 0 ? splat(-1) : a)         \
  X(square, 1, (a * a))                                        \
  X(sqrt, 1, square_root(a))                                   \
  X(rsqrt, 1, 1 / square_root(a))                              \
  X(exp, 1, exponential(a))                                    \
  X(expm1, 1, exponential_minus_one(a))                        \
  X(log, 1, logarithm(a))                                      \
  X(log1p, 1, logarithm_of_one_plus(a))                        \
  X(tanh, 1, hyperbolic_tangent(a))                            \
  X(logistic, 1, logistic(a))                                  \
  X(erf, 1, error_function(a))                                 \
  X(erfc, 1, complementary_error(a))                           \
  X(is_finite, 1, truth(magnitude(a) < kInfinity))             \
  X(add, 2, a + b)                                             \
  X(sub, 2, a - b)                                             \
  X(mul, 2, (a * b))                                           \
  X(div, 2, a / b)                                             \
  X(max, 2, maximum(a, b))                                     \
  X(min, 2, minimum(a, b))                                     \
  X(eq, 2, truth(a == b))                                      \
  X(ne, 2, truth(a != b))                                      \
  X(lt, 2, truth(a < b))                                       \
  X(le, 2, truth(a <= b))                                      \
  X(gt, 2, truth(a > b))                                       \
  X(ge, 2, truth(a >= b))                                      \
  X(multiply_add, 3, (a * b + c))                              \
  X(clamp, 3, minimum(maximum(a, b), c))                       \
  X(select_n, 3, a != 0 ? c : b)

// The others, with what their arguments `a`, `b` and `c` are.
#define IPU_STRUCTURAL(X)                                                           \
  X(constant)    /* a: the bits of a float */                                       \
  X(scalar)      /* a: an access that is the same for all elements */               \
  X(load)        /* a: an access. b: whether no other instruction has the target */ \
  X(product)     /* The tile of the product that precedes the program */            \
  X(spread)      /* a: one value for each row, to repeat along it */                \
  X(reduce_sum)  /* a: what to reduce along each row */                             \
  X(reduce_max)                                                                     \
  X(sum_columns) /* a: what to sum. b: which of the column sums */

#define IPU_ENUMERATOR(name, ...) name,
enum class Op : Index { IPU_ELEMENTWISE(IPU_ENUMERATOR) IPU_STRUCTURAL(IPU_ENUMERATOR) };

struct Instruction {
  Op op;
  Index target, a, b, c;  // Registers, unless the operation says otherwise.
  Index per_row;          // Whether the target has one value for each row, or for each element.
  Index output;           // The access that the result is stored by, or -1.
};

// Where a buffer keeps the elements of the matrix.
struct Access {
  Buffer buffer;
  Walk rows, columns;

  explicit Access(Plan& plan) : buffer(plan.buffer()), rows(plan), columns(plan) {}

  // Returns the address of a tile if it is consecutive floats, and otherwise null.
  float* in_place(Range r, Range c) const {
    const bool joins_up = r.size() == 1 || rows.is_line(c.size());
    if (buffer.is_bool || !columns.is_line(1) || !joins_up) return nullptr;
    return buffer.floats() + rows[r.begin] + columns[c.begin];
  }

  // Whether all the rows are the same part of the buffer.
  bool repeats(Range r) const {
    const auto [count, stride] = rows.inner();
    return stride == 0 && (rows.rank == 1 || r.begin % count + r.size() <= count);
  }

  // Calls `fn(position in the tile, offset, count, stride)` for each run of elements.
  template <class Fn>
  IPU_INLINE void for_lines(Range r, Range c, Fn fn) const {
    const Index row_stride = rows.inner().stride, stride = columns.inner().stride;
    rows.for_lines(r, [&](Index row, Index row_offset, Index row_count) {
      columns.for_lines(c, [&](Index column, Index offset, Index count) {
        for (Index i = 0; i < row_count; ++i) {
          fn((row + i) * c.size() + column, row_offset + i * row_stride + offset, count, stride);
        }
      });
    });
  }

  void read(Range r, Range c, float* __restrict tile) const {
    if (!buffer.is_bool) {
      return for_lines(r, c, [&](Index at, Index offset, Index count, Index stride) {
        copy(tile + at, buffer.floats() + offset, count, stride);
      });
    }
    const auto* bytes = static_cast<const uint8_t*>(buffer.data);
    for_lines(r, c, [&](Index at, Index offset, Index count, Index stride) {
      for (Index i = 0; i < count; ++i) tile[at + i] = bytes[offset + i * stride];
    });
  }

  // The columns of a result are consecutive.
  void write(Range r, Range c, const float* __restrict tile) const {
    for_lines(r, c, [&](Index at, Index offset, Index count, Index) {
      if (!buffer.is_bool) return copy(buffer.floats() + offset, tile + at, count);
      auto* bytes = static_cast<uint8_t*>(buffer.data) + offset;
      for (Index i = 0; i < count; ++i) bytes[i] = tile[at + i] != 0;
    });
  }
};

// How the matrix is divided among tasks: `sheets` of `height` rows each, cut into blocks.
struct Blocks {
  Index sheets, height, width, block_height, block_width;

  Index per_sheet() const { return ceil_div(height, block_height); }
  Index down() const { return sheets * per_sheet(); }
  Index count() const { return down() * ceil_div(width, block_width); }
  Range columns(Index across) const { return Range{0, width}.part(across, block_width); }
  Range rows(Index down) const {
    const Index first = down / per_sheet() * height;
    return Range{first, first + height}.part(down % per_sheet(), block_height);
  }
};

// The sums of the columns over runs of rows, added to the result's row for that run. Each block has
// subtotals of its own, which are added in a fixed order, so that threads do not change the result.
class ColumnSum {
 public:
  explicit ColumnSum(Plan& plan) : result_(plan.buffer().floats()), size_(plan.word()), rows_(plan) {}

  Index room(const Blocks& blocks) const {
    return (blocks.down() + rows_.size() / run()) * blocks.width;
  }

  void begin(const Blocks& blocks, float* subtotals) {
    subtotals_ = subtotals, width_ = blocks.width;
    fill(subtotals, 0, room(blocks));
  }

  void add(Index block, Range r, Range c, const float* tile) const {
    rows_.for_lines(r, [&](Index row, Index, Index count) {
      add_rows(subtotal(block, r.begin + row) + c.begin, tile + row * c.size(), count, c.size());
    });
  }

  void end(const Blocks& blocks) const {
    fill(result_, 0, size_);
    for (Index block = 0; block < blocks.down(); ++block) {
      const Range r = blocks.rows(block);
      rows_.for_lines(r, [&](Index row, Index offset, Index) {
        add_rows(result_ + offset, subtotal(block, r.begin + row), 1, width_);
      });
    }
  }

 private:
  Index run() const { return rows_.inner().count; }
  float* subtotal(Index block, Index row) const { return subtotals_ + (block + row / run()) * width_; }

  static void add_rows(float* totals, const float* rows, Index count, Index width) {
    for (Index column = 0; column < width; column += kLanes) {
      const Index lanes = std::min<Index>(kLanes, width - column);
      const float* from = rows + column;
      Floats sums[4] = {};
      Index row = 0;
      for (; row + 4 <= count; row += 4) {
        IPU_UNROLL
        for (int i = 0; i < 4; ++i) sums[i] += load(from + (row + i) * width, lanes);
      }
      for (; row < count; ++row) sums[0] += load(from + row * width, lanes);
      const Floats sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
      store(totals + column, load(totals + column, lanes) + sum, lanes);
    }
  }

  float* result_;
  Index size_;
  Walk rows_;  // Its inner loop is a run, with a stride of zero.
  float* subtotals_ = nullptr;
  Index width_ = 0;
};

struct Program {
  static constexpr Index kTile = 1024;  // The most floats in a register, unless a row must fit.

  Index height, width;
  bool needs_whole_rows;
  Index registers;
  std::vector<Access> accesses;
  std::vector<ColumnSum> sums;
  Index length;
  const Instruction* code;

  explicit Program(Plan& plan)
      : height(plan.word()), width(plan.word()), needs_whole_rows(plan.word()),
        registers(plan.word()), accesses(plan.list<Access>()), sums(plan.list<ColumnSum>()),
        length(plan.word()), code(plan.array<Instruction>(length)) {}

  // Calls `compute()`, which must run the program on every block.
  template <class Compute>
  void over(const Blocks& blocks, Compute compute) {
    thread_local Scratch<float> scratch;
    Index room = 0;
    for (const ColumnSum& sum : sums) room += sum.room(blocks);
    float* next = scratch.reserve(room);
    for (ColumnSum& sum : sums) sum.begin(blocks, std::exchange(next, next + sum.room(blocks)));
    compute();
    for (const ColumnSum& sum : sums) sum.end(blocks);
  }
};

// A matrix in memory whose columns are consecutive.
struct Rows {
  float* first;
  Index stride;
};

// One thread's registers.
class Machine {
 public:
  explicit Machine(const Program& program) : program_(program), registers_(program.registers) {
    thread_local Scratch<float> scratch;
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
    block_ = block;
    for (Index i = 0; (columns_ = columns.part(i, width)).size() > 0; ++i) {
      for (Index j = 0; (rows_ = rows.part(j, height)).size() > 0; ++j) {
        if (product.first) {
          product_ = {product.first + j * height * product.stride + i * width, product.stride};
        }
        for (Index step = 0; step < program_.length; ++step) execute(program_.code[step]);
      }
    }
  }

 private:
  struct Register {
    const float* data;
    Index mask;  // For a position. It is zero if `data` is one vector that stands for all.
    float* own;
    Index offset = 0, height = 0;  // Of the repeated row that `own` holds.
    Range columns{};
  };

  void execute(const Instruction& instruction) {
    const Range columns = instruction.per_row ? Range{0, 1} : columns_;
    const Access* output = instruction.output < 0 ? nullptr : &program_.accesses[instruction.output];
    float* destination = output ? output->in_place(rows_, columns) : nullptr;
    Register& target = registers_[instruction.target];
    float* to = destination ? destination : target.own;
    const Index count = rows_.size() * columns.size();
    const auto source = [&]() -> const Register& { return registers_[instruction.a]; };

    const float* result = to;
    switch (instruction.op) {
#define IPU_CASE(name, arity, expression)                                                 \
  case Op::name:                                                                          \
    map<arity>(instruction, to, count, [](Floats a, [[maybe_unused]] Floats b,            \
                                          [[maybe_unused]] Floats c) { return expression; }); \
    break;
      IPU_ELEMENTWISE(IPU_CASE)
      case Op::constant:
        return hold(target, Floats(Ints{} + int32_t(instruction.a)));
      case Op::scalar:
        program_.accesses[instruction.a].read({0, 1}, {0, 1}, to);
        return hold(target, splat(*to));
      case Op::load:
        return read(program_.accesses[instruction.a], columns, instruction.b, target);
      case Op::product:
        result = consecutive_product(to);
        break;
      case Op::spread:
        spread(source(), to);
        break;
      case Op::reduce_sum:
        reduce(source().data, 0, to, [](Floats a, Floats b) { return a + b; });
        break;
      case Op::reduce_max:
        reduce(source().data, -kInfinity, to, [](Floats a, Floats b) { return maximum(a, b); });
        break;
      case Op::sum_columns:
        return program_.sums[instruction.b].add(block_, rows_, columns, source().data);
    }
    target.data = result, target.mask = -1;
    if (output && result != destination) output->write(rows_, columns, result);
  }

  template <int kArity, class Fn>
  __attribute__((noinline, flatten)) void map(const Instruction& instruction, float* to,
                                              Index count, Fn fn) const {
    const Register a = registers_[instruction.a], b = kArity > 1 ? registers_[instruction.b] : a,
                   c = kArity > 2 ? registers_[instruction.c] : a;
    Index i = 0;
    _Pragma("GCC unroll 2")
    for (; i + kLanes <= count; i += kLanes) {
      const auto at = [i](const Register& r) { return load(r.data + (i & r.mask)); };
      store(to + i, fn(at(a), at(b), at(c)));
    }
    if (const Index rest = count - i) {
      const auto at = [=](const Register& r) { return load(r.data + (i & r.mask), rest); };
      store(to + i, fn(at(a), at(b), at(c)), rest);
    }
  }

  static void hold(Register& target, Floats value) {
    store(target.own, value);
    target.data = target.own, target.mask = 0;
  }

  void read(const Access& access, Range columns, bool is_kept, Register& target) const {
    target.mask = -1;
    if ((target.data = access.in_place(rows_, columns))) return;
    target.data = target.own;
    if (is_kept && access.repeats(rows_)) {  // Such as a bias, which serves many tiles.
      const Index offset = access.rows[rows_.begin];
      const bool is_same = offset == target.offset && columns == target.columns;
      if (is_same && rows_.size() <= target.height) return;
      target.offset = offset, target.columns = columns, target.height = rows_.size();
    } else {
      target.height = 0;
    }
    access.read(rows_, columns, target.own);
  }

  const float* consecutive_product(float* spare) const {
    const Index width = columns_.size();
    if (rows_.size() == 1 || product_.stride == width) return product_.first;
    for (Index row = 0; row < rows_.size(); ++row) {
      copy(spare + row * width, product_.first + row * product_.stride, width);
    }
    return spare;
  }

  void spread(const Register& values, float* to) const {
    for (Index row = 0, width = columns_.size(); row < rows_.size(); ++row) {
      fill(to + row * width, values.data[row], width);
    }
  }

  template <class Fn>
  void reduce(const float* from, float neutral, float* to, Fn fn) const {
    const Index width = columns_.size();
    for (Index row = 0; row < rows_.size(); ++row, from += width) {
      Floats even = splat(neutral), odd = even;
      Index i = 0;
      for (; i + 2 * kLanes <= width; i += 2 * kLanes) {
        even = fn(even, load(from + i)), odd = fn(odd, load(from + i + kLanes));
      }
      for (; i < width; i += kLanes) {
        const Index lanes = std::min<Index>(kLanes, width - i);
        even = fn(even, first_lanes(lanes) ? load(from + i, lanes) : splat(neutral));
      }
      to[row] = fold_lanes(fn(even, odd), fn);
    }
  }

  const Program& program_;
  std::vector<Register> registers_;
  Index block_ = 0;
  Range rows_{}, columns_{};
  Rows product_{};
};

}  // namespace ipu
