// A program of elementwise operations and reductions over a matrix, and the buffers that it uses.
#pragma once

#include "instructions.h"
#include "plan.h"

namespace ipu {

// Where a buffer keeps the elements of the matrix.
struct Access {
  Buffer buffer;
  Walk rows, columns;

  explicit Access(Plan& plan) : buffer(plan.buffer()), rows(plan), columns(plan) {}

  // Returns where a tile lies, unless it has to be gathered.
  IPU_INLINE Rows in_place(Range r, Range c) const {
    const bool is_consecutive =
        c.size() == 1 || (columns.inner().stride == 1 && columns.is_strided(c));
    if (buffer.is_bool || !is_consecutive || !rows.is_strided(r)) return {};
    return {buffer.floats() + rows[r.begin] + columns[c.begin],
            r.size() > 1 ? rows.inner().stride : c.size()};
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

// Adds the sum of `count` rows to `totals`.
inline void add_rows(float* totals, Rows rows, Index count, Index width) {
  for (Index column = 0; column < width; column += kLanes) {
    const Index lanes = std::min<Index>(kLanes, width - column);
    if (count == 1) {
      store(totals + column, load(totals + column, lanes) + load(rows.first + column, lanes),
            lanes);
      continue;
    }
    Floats sums[4] = {};
    Index row = 0;
    for (; row + 4 <= count; row += 4) {
      IPU_UNROLL
      for (int i = 0; i < 4; ++i) sums[i] += load(rows[row + i] + column, lanes);
    }
    for (; row < count; ++row) sums[0] += load(rows[row] + column, lanes);
    const Floats sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    store(totals + column, load(totals + column, lanes) + sum, lanes);
  }
}

// The sums of the columns over runs of rows, added to the result's row for that run. Each block has
// subtotals of its own, which are added in a fixed order, so that threads do not change the result.
class ColumnSum {
 public:
  explicit ColumnSum(Plan& plan)
      : result_(plan.buffer().floats()), size_(plan.word()), rows_(plan) {}

  Index room(const Blocks& blocks) const {
    return (blocks.down() + rows_.size() / run()) * blocks.width;
  }

  void begin(const Blocks& blocks, float* subtotals) {
    subtotals_ = subtotals, width_ = blocks.width;
    fill(subtotals, 0, room(blocks));
  }

  void add(Index block, Range r, Range c, Rows tile) const {
    rows_.for_lines(r, [&](Index row, Index, Index count) {
      add_rows(subtotal(block, r.begin + row) + c.begin, {tile[row], tile.stride}, count, c.size());
    });
  }

  void end(const Blocks& blocks) const {
    fill(result_, 0, size_);
    for (Index block = 0; block < blocks.down(); ++block) {
      const Range r = blocks.rows(block);
      rows_.for_lines(r, [&](Index row, Index offset, Index) {
        add_rows(result_ + offset, {subtotal(block, r.begin + row), 0}, 1, width_);
      });
    }
  }

 private:
  Index run() const { return rows_.inner().count; }
  float* subtotal(Index block, Index row) const {
    return subtotals_ + (block + row / run()) * width_;
  }

  float* result_;
  Index size_;
  Walk rows_;  // Its inner loop is a run, with a stride of zero.
  float* subtotals_ = nullptr;
  Index width_ = 0;
};

struct Program {
  Index height, width;
  bool needs_whole_rows;
  std::vector<Access> accesses;
  std::vector<ColumnSum> sums;
  Index registers;
  Index prologue, length;  // The first instructions give scalars, which serve all tiles.
  const Instruction* code;

  explicit Program(Plan& plan)
      : height(plan.word()),
        width(plan.word()),
        needs_whole_rows(plan.word()),
        accesses(plan.list<Access>()),
        sums(plan.list<ColumnSum>()),
        registers(plan.word()),
        prologue(plan.word()),
        length(plan.word()),
        code(plan.array<Instruction>(length)) {}

  const Instruction& first() const { return code[prologue]; }
  bool has_product() const { return first().op == Op::product; }
};

}  // namespace ipu
