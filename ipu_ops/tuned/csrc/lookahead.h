// Fetches the memory that will be needed next, a little with each step of a product's inner loop.
//
// Copying a block's input and running its program wait for memory, and multiplying does not use it.
// Spreading the fetches over the multiplications lets the two overlap.
#pragma once

#include <array>

#include "vectors.h"

namespace ipu {

class Lookahead {
 public:
  // Addresses are integers here, because a guess may lie outside any array.
  struct Cursor {
    uintptr_t address, step;

    IPU_INLINE void fetch() { __builtin_prefetch(reinterpret_cast<void*>(address += step), 0, 2); }
  };

  void clear() { first_ = count_ = 0; }

  void add(const float* begin, Index size) { add(reinterpret_cast<uintptr_t>(begin), size); }

  // Guesses that the next block reads as much again, right after what this one read.
  void add_sequel(const float* begin, Index size) {
    add(reinterpret_cast<uintptr_t>(begin) + 4 * size, size);
  }

  // Spreads what remains over that many steps.
  void pace(Index steps) {
    Index bytes = 0;
    for (Index i = first_; i < count_; ++i) bytes += spans_[i].end - spans_[i].begin;
    step_ = std::min<Index>(kLine, ceil_div(bytes, std::max<Index>(steps, 1)));
  }

  // Returns the cursor for the next `steps`.
  IPU_INLINE Cursor take(Index steps) {
    if (first_ == count_) return {reinterpret_cast<uintptr_t>(this), 0};
    Span& span = spans_[first_];
    const Cursor cursor{span.begin, step_};
    first_ += (span.begin += steps * step_) >= span.end;
    return cursor;
  }

 private:
  static constexpr Index kLine = 64, kMostFloats = 64 << 10;  // More would evict itself.
  struct Span {
    uintptr_t begin, end;
  };

  void add(uintptr_t begin, Index size) {
    if (first_ == count_) clear();
    if (count_ < Index(spans_.size()) && size <= kMostFloats) spans_[count_++] = {begin, begin + 4 * size};
  }

  std::array<Span, 12> spans_;
  Index first_ = 0, count_ = 0;
  uintptr_t step_ = 0;
};

}  // namespace ipu
