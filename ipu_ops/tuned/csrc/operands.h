// Copies parts of a product's operands into the cache, in the form that the tiles read.
#pragma once

#include "plan.h"

namespace ipu {

// A convolution's input with its padding, as a dense array of pixels that is never stored whole.
class PaddedImages {
 public:
  struct Axis {
    Index size;           // With the padding.
    Index before;         // How much of the padding comes first. If negative, the input is cropped.
    Index count, stride;  // Of the input.
  };

  explicit PaddedImages(Plan& plan)
      : rank_(plan.word()), axes_(plan.array<Axis>(rank_)), channels_(plan) {}

  bool exists() const { return rank_ > 0; }

  // The elements of the pixels from the one that holds `first` to the one that holds `last`.
  Range around(Index first, Index last) const {
    const Index pixel = channels_.size();
    return {first / pixel * pixel, (last / pixel + 1) * pixel};
  }

  // Returns the offsets in `input` of the first pixel that it read, and of the end of the last.
  Range copy_out(const float* input, Range elements, float* to) const {
    Range read{0, 0};
    const Index pixel = channels_.size(), end = elements.end / pixel;
    const Axis& last = axes_[rank_ - 1];
    for (Index next = elements.begin / pixel; next < end;) {
      const Index begin = next % last.size, stop = std::min(last.size, begin + end - next);
      Index offset = 0;
      const bool is_real = find_line(next / last.size, offset);
      const Index low = is_real ? std::clamp(last.before, begin, stop) : stop;
      const Index high = std::clamp(last.before + last.count, low, stop);
      fill(to, 0, (low - begin) * pixel);
      if (low < high) {
        offset += (low - last.before) * last.stride;
        copy_pixels(to + (low - begin) * pixel, input + offset, high - low);
        read = {read.size() ? read.begin : offset, offset + (high - low) * last.stride};
      }
      fill(to + (high - begin) * pixel, 0, (stop - high) * pixel);
      to += (stop - begin) * pixel, next += stop - begin;
    }
    return read;
  }

 private:
  // Finds where a line of pixels is in the input. Returns false if it is all padding.
  bool find_line(Index line, Index& offset) const {
    for (Index i = rank_ - 2; i >= 0; line /= axes_[i--].size) {
      const Index position = line % axes_[i].size - axes_[i].before;
      if (position < 0 || position >= axes_[i].count) return false;
      offset += position * axes_[i].stride;
    }
    return true;
  }

  void copy_pixels(float* to, const float* from, Index count) const {
    const Index pixel = channels_.size(), stride = axes_[rank_ - 1].stride;
    if (channels_.is_line(1) && stride == pixel) {
      return copy(to, from + channels_.start, count * pixel);
    }
    for (Index i = 0; i < count; ++i) {
      channels_.gather(to + i * pixel, from + i * stride, {0, pixel});
    }
  }

  Index rank_;
  const Axis* axes_;
  Walk channels_;
};

// These copy `b[depth, columns]` to rows of whole vectors, given the offset of each row in `b`.

inline void pack_rows(float* to, const float* b, const Index* rows, Index count, const Walk& walk,
                      Range columns) {
  const Index pitch = round_up(columns.size(), kLanes), stride = walk.inner().stride;
  if (pitch != columns.size()) {
    for (Index k = 1; k <= count; ++k) store(to + k * pitch - kLanes, Floats{});
  }
  walk.for_lines(columns, [&](Index column, Index offset, Index length) {
    for (Index k = 0; k < count; ++k) {
      copy(to + k * pitch + column, b + offset + rows[k], length, stride);
    }
  });
}

// For a `b` that is consecutive along the inner loop of `depth_walk`.
inline void pack_transposed(float* to, const float* b, const Walk& depth_walk, Range depth,
                            const Walk& walk, Range columns) {
  const Index pitch = round_up(columns.size(), kLanes);
  for (Index i = 0; i * kLanes < columns.size(); ++i) {
    const Range lanes = columns.part(i, kLanes);
    Index offsets[kLanes];
    walk.list(lanes, offsets);
    std::fill(offsets + lanes.size(), offsets + kLanes, offsets[0]);
    depth_walk.for_lines(depth, [&](Index first, Index offset, Index length) {
      for (Index k = 0; k < length; k += kLanes) {
        const Index count = std::min<Index>(kLanes, length - k);
        Floats square[kLanes];
        IPU_UNROLL
        for (int j = 0; j < kLanes; ++j) square[j] = load(b + offsets[j] + offset + k, count);
        transpose(square);
        IPU_UNROLL
        for (int j = 0; j < kLanes; ++j) {
          if (j < count) store(to + (first + k + j) * pitch + i * kLanes, square[j]);
        }
      }
    });
  }
}

// Makes `count` rows whose lanes alternate between a row of `b` and the one `partner` floats on.
inline void pack_pairs(float* to, const float* b, Index count, Index stride, Index partner,
                       Index width) {
  for (Index k = 0; k < count; ++k, b += stride) {
    for (Index column = 0; column < width; column += kLanes) {
      const Index lanes = std::min<Index>(kLanes, width - column);
      const Floats first = load(b + column, lanes), second = load(b + partner + column, lanes);
      store(std::exchange(to, to + kLanes), zip<0>(first, second));
      if (lanes > kLanes / 2) store(std::exchange(to, to + kLanes), zip<1>(first, second));
    }
  }
}

}  // namespace ipu
