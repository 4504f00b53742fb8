// What a call is given: its buffers, and the integers that say what to do with them.
#pragma once

#include <vector>

#include "vectors.h"

namespace ipu {

// An operand or a result, of float32 or bool.
struct Buffer {
  void* data;
  bool is_bool;

  float* floats() const { return static_cast<float*>(data); }
};

// Reads the integers that `calls.py` wrote, in order.
class Plan {
 public:
  Plan(const Index* words, const std::vector<Buffer>& buffers) : next_(words), buffers_(buffers) {}

  Index word() { return *next_++; }
  const Buffer& buffer() { return buffers_[word()]; }

  // Takes the part of a buffer that starts at an index in another, clamped as XLA clamps it.
  Buffer window() {
    const Buffer whole = buffer();
    const Index index = *static_cast<const int32_t*>(buffer().data), entry = word(), last = word();
    const Index bytes = std::clamp<Index>(index * entry, 0, last) * (whole.is_bool ? 1 : 4);
    return {static_cast<char*>(whole.data) + bytes, whole.is_bool};
  }

  // Takes `count` structs that consist of words.
  template <class T>
  const T* array(Index count) {
    const T* first = reinterpret_cast<const T*>(next_);
    next_ += count * sizeof(T) / sizeof(Index);
    return first;
  }

  // Takes a count, and that many objects that read themselves.
  template <class T>
  std::vector<T> list() {
    std::vector<T> items;
    const Index count = word();
    items.reserve(count);
    for (Index i = 0; i < count; ++i) items.emplace_back(*this);
    return items;
  }

 private:
  const Index* next_;
  const std::vector<Buffer>& buffers_;
};

struct Range {
  Index begin, end;

  Index size() const { return end - begin; }
  bool operator==(const Range& other) const { return begin == other.begin && end == other.end; }

  // Part `i`, when the range is cut into parts of `most`.
  Range part(Index i, Index most) const {
    return {begin + i * most, std::min(end, begin + (i + 1) * most)};
  }
};

// A matrix in memory whose columns are consecutive.
struct Rows {
  float* first;
  Index stride;

  float* operator[](Index row) const { return first + row * stride; }
  explicit operator bool() const { return first; }
};

// Nested strided loops, which give each index an offset in a buffer. See `walks.py`.
struct Walk {
  struct Loop {
    Index count, stride;
  };

  Index start, rank;
  const Loop* loops;  // The outermost is first, and there is at least one.

  explicit Walk(Plan& plan)
      : start(plan.word()), rank(plan.word()), loops(plan.array<Loop>(rank)) {}

  const Loop& inner() const { return loops[rank - 1]; }
  bool is_line(Index stride) const {
    return rank == 1 && (inner().stride == stride || size() == 1);
  }

  // Whether all of `range` is in one run of the inner loop.
  bool is_strided(Range range) const {
    return rank == 1 || range.begin % inner().count + range.size() <= inner().count;
  }

  Index size() const {
    Index size = 1;
    for (Index i = 0; i < rank; ++i) size *= loops[i].count;
    return size;
  }

  Index operator[](Index index) const {
    Index offset = start;
    for (Index i = rank - 1; i > 0; index /= loops[i--].count) {
      offset += index % loops[i].count * loops[i].stride;
    }
    return offset + index * loops[0].stride;
  }

  // Calls `fn(position in range, offset, count)` for each run of the inner loop.
  template <class Fn>
  IPU_INLINE void for_lines(Range range, Fn fn) const {
    if (range.size() <= 0) return;
    if (rank == 1) return fn(0, start + range.begin * inner().stride, range.size());
    // The loop around the inner one advances without a division.
    const auto [length, stride] = inner();
    const auto [lines, line_stride] = loops[rank - 2];
    Index skipped = range.begin % length, line = range.begin / length % lines;
    Index offset = (*this)[range.begin - skipped];
    for (Index i = range.begin; i < range.end; skipped = 0) {
      const Index count = std::min(length - skipped, range.end - i);
      fn(i - range.begin, offset + skipped * stride, count);
      i += count, offset += line_stride;
      if (++line == lines) line = 0, offset = (*this)[i];
    }
  }

  void list(Range range, Index* offsets) const {
    const Index stride = inner().stride;
    for_lines(range, [&](Index position, Index offset, Index count) {
      for (Index i = 0; i < count; ++i) offsets[position + i] = offset + i * stride;
    });
  }

  IPU_INLINE void gather(float* to, const float* from, Range range) const {
    for_lines(range, [&](Index position, Index offset, Index count) {
      copy(to + position, from + offset, count, inner().stride);
    });
  }
};

}  // namespace ipu
