// Computes blocks of a product on one thread.
#pragma once

#include "product.h"
#include "threads.h"

namespace ipu {

class Multiplier {
 public:
  // The floats of `b` that are packed at once. They should fit in the second-level cache.
  static constexpr Index kPacked = 160 << 10;

  struct Memory {
    Scratch<float> packed, unpaired, pixels;
    Scratch<Index> a_rows, c_rows, a_depth, b_depth;
  };

  // If `keeps_b`, all the depth of a block's columns is packed, and serves the next blocks too.
  Multiplier(const Product& product, bool keeps_b, Memory& memory, Lookahead& lookahead)
      : p_(product), keeps_b_(keeps_b), memory_(memory), lookahead_(lookahead) {
    panel_.lookahead = &lookahead;
  }

  // Sums over one of `parts` equal parts of the depth. `rows` must not divide a pair.
  void compute(Index sheet, Range rows, Range columns, Index part, Index parts, Rows result) {
    const Index pitch = packed_width(columns.size());
    const float* b = p_.b + p_.b_sheets[sheet];
    const bool is_packed = keeps_b_ && b == packed_b_ && columns == packed_columns_;
    const Index slab = this->slab(columns, parts > 1 ? p_.a_rows.size() : 0);
    float* packed = memory_.packed.reserve(pitch * (keeps_b_ ? p_.total_depth() : slab));
    packed_b_ = b, packed_columns_ = columns;
    if (p_.phases.size() > 1 && p_.images.exists()) stage_all_phases(sheet, rows);

    for (Index phase = 0; phase < Index(p_.phases.size()); ++phase) {
      const Product::Phase& walks = p_.phases[phase];
      const auto edge = [&](Index i) { return walks.a.size() / step_ * i / parts * step_; };
      const Range depth{edge(part), edge(part + 1)};
      list_rows(sheet, rows, phase, result.stride);
      if (depth.size() == 0) {
        for (Index i = 0; i < panel_.rows; ++i) {
          fill(result.first + panel_.c_rows[i], 0, columns.size());
        }
        continue;
      }
      const Index even_slab = round_up(even_part(depth.size(), slab), 2);
      for (Index i = 0; i * even_slab < depth.size(); ++i) {
        const Range k = depth.part(i, even_slab);
        const float* a = find_a(walks.a, k);
        if (k.end < depth.end || parts > 1) {
          expect_b(b, walks.b, {k.end, k.end + k.size()}, columns);
        }
        if (k.end < depth.end || parts > 1) {
          lookahead_.hurry(rows.size() * pitch * k.size() / (2 * kLanes));
        }
        for_panels(form_, columns, [&](Range panel) {
          float* room = packed + packed_width(panel.begin - columns.begin) * k.size();
          find_b(b, walks.b, k, panel, room, is_packed);
          panel_.a = a + (p_.is_by_column ? panel.begin : 0);
          panel_.c = result.first + panel.begin - columns.begin;
          panel_.width = panel.size();
          multiply_slab(k.size() / step_, i > 0);
        });
        if (keeps_b_) packed += pitch * k.size();
      }
    }
  }

  // Has the first slab of a later block's `b` fetched, unless it is packed already.
  void expect_b(Index sheet, Range columns) {
    const float* b = p_.b + p_.b_sheets[sheet];
    const Walk& depth = p_.phases[0].b;
    expect_b(b, depth, {0, std::min(depth.size(), slab(columns, 0))}, columns);
  }

  // Has the first slab of a later block's `a` fetched, if its rows are consecutive and its depth
  // not.
  void expect_a(Index sheet, Range rows) {
    const Walk& depth = p_.phases[0].a;
    if (p_.images.exists() || !p_.a_rows.is_line(1) || depth.rank > 1) return;
    float* first = const_cast<float*>(p_.a) + p_.a_sheets[sheet] + p_.a_rows[rows.begin] + depth[0];
    lookahead_.add({first, depth.inner().stride}, std::min(depth.size(), kSlab), rows.size());
  }

 private:
  static constexpr Index kSlab = 1024;         // The most depth that is prepared at once.
  static constexpr Index kPanelFloats = 8192;  // Of `b`, for the first-level cache.

  // The floats that a row of `b` takes when it is packed.
  Index packed_width(Index columns) const {
    return ceil_div(columns, columns_per_vector(form_)) * kLanes / step_;
  }

  // What is read from memory must leave room in the cache to fetch the next slab.
  Index slab(Range columns, Index streamed_rows) const {
    const Index width = packed_width(columns.size());
    const Index most = keeps_b_
                           ? kPacked / width
                           : kPacked / 3 / (width + streamed_rows / (p_.images.exists() ? 4 : 1));
    return std::clamp<Index>(most, 128, kSlab) / 2 * 2;
  }

  void expect_b(const float* b, const Walk& depth, Range k, Range columns) {
    const Walk& across = p_.b_columns;
    k.end = std::min(k.end, depth.size());
    if (k.size() <= 0 || !depth.is_strided(k) || !across.is_strided(columns)) return;
    float* first = const_cast<float*>(b) + depth[k.begin] + across[columns.begin];
    if (across.inner().stride == 1)
      lookahead_.add({first, depth.inner().stride}, k.size(), columns.size());
    else if (depth.inner().stride == 1)
      lookahead_.add({first, across.inner().stride}, columns.size(), k.size());
  }

  void list_rows(Index sheet, Range rows, Index phase, Index c_stride) {
    Index *a_rows = memory_.a_rows.reserve(rows.size()),
          *c_rows = memory_.c_rows.reserve(rows.size());
    const Index start = p_.a_sheets[sheet], skip = form_ == Lanes::kRowPairs ? 2 : 1;
    Index count = 0;
    p_.for_lines(rows, phase, [&](Index position, Index offset, Index length) {
      const Index a_step = skip * p_.a_rows.inner().stride,
                  c_step = skip * p_.inner_period() * c_stride;
      Index* __restrict a = a_rows + count, * __restrict c = c_rows + count;
      Index a_row = start + offset, c_row = position * c_stride;
      const Index listed = length >> (skip - 1);
      for (Index i = 0; i < listed; ++i, a_row += a_step, c_row += c_step) {
        a[i] = a_row, c[i] = c_row;
      }
      count += listed;
    });
    panel_.a_rows = a_rows, panel_.c_rows = c_rows, panel_.c_stride = c_stride, panel_.rows = count;
  }

  // Lists the depth's offsets, and returns what they are relative to.
  const float* find_a(const Walk& walk, Range k) {
    Index* offsets = a_depth_ = memory_.a_depth.reserve(kSlab);
    walk.list(k, offsets);
    if (panel_.rows) {
      const Index *top = panel_.a_rows, *bottom = top + panel_.rows - 1;
      const Index first = *top + offsets[0];
      const Index last = *bottom + offsets[k.size() - 1] + (form_ == Lanes::kRowPairs);
      if (p_.images.exists())
        stage(first, last);
      else
        expect_sequel(p_.a, {first, last + 1}, panel_.rows * k.size());
    }
    for (Index i = 0; i * step_ < k.size(); ++i) offsets[i] = offsets[i * step_] - staged_.begin;
    return p_.images.exists() ? pixels_ : p_.a;
  }

  // `count` elements were read from `span`. If they are most of it, the operand is read in order.
  void expect_sequel(const float* operand, Range span, Index count) {
    if (p_.is_repeated) return;  // What follows these rows is another thread's.
    if (0 < span.size() && span.size() <= 2 * count) {
      lookahead_.add_sequel(operand + span.begin, span.size());
    }
  }

  // Makes sure that `pixels_` holds these offsets of the padded images, and all between.
  void stage(Index first, Index last) {
    const Range needed = p_.images.around(first, last);
    if (staged_.begin <= needed.begin && needed.end <= staged_.end) return;
    staged_ = needed;
    pixels_ = memory_.pixels.reserve(needed.size() + kLanes);  // Tiles read whole vectors.
    const Range read = p_.images.copy_out(p_.a, needed, pixels_);
    expect_sequel(p_.a, read, needed.size());
    store(pixels_ + needed.size(), Floats{});
  }

  // The phases read nearly the same pixels, so one copy serves them all.
  void stage_all_phases(Index sheet, Range rows) {
    Index first = std::numeric_limits<Index>::max(), last = -1;
    for (Index phase = 0; phase < Index(p_.phases.size()); ++phase) {
      const Walk& depth = p_.phases[phase].a;
      if (depth.size() == 0 || depth.size() > kSlab) continue;
      const Index front = depth[0], back = depth[depth.size() - 1];
      p_.for_lines(rows, phase, [&](Index, Index offset, Index length) {
        first = std::min(first, offset + front);
        last = std::max(last, offset + (length - 1) * p_.a_rows.inner().stride + back);
      });
    }
    if (first <= last) stage(p_.a_sheets[sheet] + first, p_.a_sheets[sheet] + last);
  }

  // Points the panel at its part of `b`, which it packs into `room` if that is needed and not done.
  void find_b(const float* b, const Walk& walk, Range k, Range columns, float* room,
              bool is_packed) {
    const bool is_strided = p_.b_columns.is_line(1) && walk.rank == 1;
    const Index pitch = round_up(columns.size(), kLanes);
    const float* rows = b + walk[k.begin] + p_.b_columns[columns.begin];
    Index stride = walk.inner().stride;
    b_ = room, panel_.b_stride = packed_width(columns.size()) * step_;
    if (!is_paired(form_)) {
      // With few rows a copy does not pay, unless the rows of `b` would crowd into a few cache
      // sets.
      const bool is_read_once = !p_.is_repeated && p_.a_rows.size() <= (stride % 256 ? 64 : 12);
      if (is_strided && pitch == columns.size() && (stride == pitch || is_read_once)) {
        b_ = rows, panel_.b_stride = stride;
      } else if (!is_packed) {
        pack(room, b, walk, k, columns);
      }
    } else if (!is_packed) {
      if (!is_strided) {
        float* unpaired = memory_.unpaired.reserve(pitch * k.size());
        pack(unpaired, b, walk, k, columns);
        rows = unpaired, stride = pitch;
      }
      pack_pairs(room, rows, k.size() / step_, stride * step_, stride * (step_ - 1),
                 columns.size());
    }
  }

  void pack(float* to, const float* b, const Walk& walk, Range k, Range columns) {
    if (p_.b_columns.inner().stride != 1 && walk.inner().stride == 1) {
      return pack_transposed(to, b, walk, k, p_.b_columns, columns);
    }
    Index* offsets = memory_.b_depth.reserve(kSlab);
    walk.list(k, offsets);
    pack_rows(to, b, offsets, k.size(), p_.b_columns, columns);
  }

  void multiply_slab(Index depth, bool accumulates) {
    const Index chunk = even_part(depth, kPanelFloats / (packed_width(panel_.width) * step_));
    for (Index k = 0; k < depth; k += chunk) {
      panel_.a_depth = a_depth_ + k, panel_.b = b_ + k * panel_.b_stride;
      panel_.depth = std::min(chunk, depth - k), panel_.accumulates = accumulates || k > 0;
      multiply(form_, panel_);
    }
  }

  const Product& p_;
  const bool keeps_b_;
  const Lanes form_ = p_.form();
  const Index step_ = form_ == Lanes::kDepthPairs ? 2 : 1;  // The depth of one multiplication.
  Memory& memory_;
  Lookahead& lookahead_;
  Panel panel_{};
  Index* a_depth_ = nullptr;
  const float *b_ = nullptr, *packed_b_ = nullptr;
  float* pixels_ = nullptr;
  Range packed_columns_{}, staged_{};
};

}  // namespace ipu
