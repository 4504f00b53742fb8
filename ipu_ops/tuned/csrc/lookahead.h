// Fetches the memory that will be needed next, a little with each step of a product's inner loop.
//
// Copying a block's input and running its program wait for memory, and multiplying does not use it.
// Spreading the fetches over the multiplications lets the two overlap.
#pragma once

#include <array>

#include "plan.h"

namespace ipu {

class Lookahead {
 public:
  // Addresses are integers here, because a guess may lie outside any array.
  struct Cursor {
    uintptr_t address, step;

    IPU_INLINE void fetch() { __builtin_prefetch(reinterpret_cast<void*>(address += step), 0, 2); }
  };

  // Starts a task of about that many cycles, over which to spread the fetches.
  void begin(Index cycles) { first_ = count_ = bytes_ = 0, cycles_ = cycles, rate_ = 0; }

  // Expects the rows of `matrix`, moved by `shift` floats.
  void add(Rows matrix, Index height, Index width, Index shift = 0) {
    if (matrix.stride == width) width *= std::exchange(height, 1);
    if (first_ == count_) first_ = count_ = bytes_ = 0;
    if (!matrix || !matrix.stride || count_ == kMostSpans || height * width > kMostFloats) return;
    const uintptr_t begin = reinterpret_cast<uintptr_t>(matrix.first) + 4 * shift;
    const auto is_same = [&](const Span& span) { return span.row == begin; };
    if (std::any_of(spans_.begin(), spans_.begin() + count_, is_same)) return;
    spans_[count_++] = {begin, 0, 4 * width, 4 * matrix.stride, height, height > 1};
    bytes_ += 4 * width * height;
    hurry(cycles_);
  }

  // Guesses that the next block reads as much again, right after what this one read.
  void add_sequel(const float* begin, Index size) {
    add({const_cast<float*>(begin), size}, 1, size, size);
  }

  // Fetches faster, if that is needed to finish in so many cycles.
  void hurry(Index cycles) { rate_ = std::max(rate_, float(bytes_) / std::max<Index>(cycles, 1)); }

  // Fetches what is due in the next so many cycles.
  IPU_INLINE void fetch(Index cycles) {
    cycles_ -= cycles;
    if (first_ == count_) return;
    const Index lines = std::min<Index>(kMostAtOnce, rate_ * cycles / kLine + 1);
    fetch_now(spans_[first_], lines);
    bytes_ -= lines * kLine, first_ += !spans_[first_].rows;
  }

  // Returns the cursor for a loop. Short rows cannot have one, and are fetched here.
  IPU_INLINE Cursor take(Index steps, Index cycles_per_step) {
    cycles_ -= steps * cycles_per_step;
    Cursor cursor{reinterpret_cast<uintptr_t>(this), 0};
    if (first_ == count_) return cursor;
    const Index step = std::min<Index>(kLine, rate_ * cycles_per_step + 1);
    Span& span = spans_[first_];
    if (span.has_gaps) {
      fetch_now(span, std::min(kMostAtOnce, ceil_div(steps * step, kLine)));
    } else {
      cursor = {span.row + span.done, uintptr_t(step)};
      span.rows -= (span.done += steps * step) >= span.bytes;
    }
    bytes_ -= steps * step;
    first_ += !span.rows;
    return cursor;
  }

 private:
  static constexpr Index kLine = 64, kMostAtOnce = 24, kMostSpans = 32;
  static constexpr Index kMostFloats = 96 << 10;  // More would evict itself.

  struct Span {
    uintptr_t row;
    Index done, bytes, stride, rows;
    bool has_gaps;
  };

  __attribute__((noinline)) static void fetch_now(Span& span, Index lines) {
    for (; lines > 0 && span.rows; --lines) {
      Cursor{span.row + span.done, 0}.fetch();
      if ((span.done += kLine) >= span.bytes) span.done = 0, span.row += span.stride, --span.rows;
    }
  }

  std::array<Span, kMostSpans> spans_;
  Index first_ = 0, count_ = 0, bytes_ = 0, cycles_ = 0;
  float rate_ = 0;  // Bytes for each cycle.
};

}  // namespace ipu
