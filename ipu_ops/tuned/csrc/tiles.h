// The innermost loop of a product, which keeps a tile of the result in registers.
#pragma once

#include "lookahead.h"
#include "plan.h"

namespace ipu {

// What the lanes of a vector of `a` hold. Pairs fill the vectors of a narrow product, and let each
// load of `a` serve twice as many of them.
enum class Lanes {
  kOne,         // One element, for all columns.
  kByColumn,    // An element for each column, as in a depthwise convolution.
  kDepthPairs,  // Two neighbours in depth. Each column of `b` has a lane for either.
  kRowPairs,    // Two neighbouring rows. Each column of `b` is in two lanes.
};

constexpr bool is_paired(Lanes lanes) { return lanes >= Lanes::kDepthPairs; }
constexpr Index columns_per_vector(Lanes lanes) { return is_paired(lanes) ? kLanes / 2 : kLanes; }

// A few vectors' width of a product: c[row, column] = sum over k of a[row, k] b[k, column].
// The rows and the depth of `a` are lists of offsets, so `a` is read wherever it lies. Of a pair,
// only the first is listed.
struct Panel {
  const float* a;
  const Index *a_rows, *a_depth;
  const float* b;  // Whole vectors.
  Index b_stride;
  float* c;
  const Index* c_rows;
  Index c_stride, rows, depth, width;
  bool accumulates;
  Lookahead* lookahead;
};

constexpr int kPanelVectors = kRegisters == 32 ? 4 : 3;

// As many as there are registers for, both for the sums and for the rows' addresses.
constexpr int tile_height(int vectors) {
  return std::min(8, (kRegisters - vectors - 1) / vectors - (kRegisters == 32 && vectors == 3));
}

template <Lanes kForm>
IPU_INLINE Floats load_a(const float* a, int vector) {
  if constexpr (kForm == Lanes::kByColumn) return load(a + vector * kLanes);
  return is_paired(kForm) ? splat_pair(a) : splat(*a);
}

// Writes the sums of one listed row.
template <Lanes kForm, int kVectors>
IPU_INLINE void store_row(float* c, const Floats (&sums)[kVectors], const Panel& p) {
  constexpr int kStep = is_paired(kForm) ? 2 : 1;
  IPU_UNROLL
  for (int v = 0; v < kVectors; v += kStep, c += kLanes) {
    const auto put = [&](float* to, Floats x) {
      if (v + kStep < kVectors) return store(to, p.accumulates ? x + load(to) : x);
      const Index lanes = p.width - v / kStep * kLanes;
      store(to, p.accumulates ? x + load(to, lanes) : x, lanes);
    };
    const Floats first = sums[v], second = sums[std::min(v + 1, kVectors - 1)];
    if constexpr (kForm == Lanes::kDepthPairs) {
      put(c, unzip<0>(first, second) + unzip<1>(first, second));
    } else if constexpr (kForm == Lanes::kRowPairs) {
      put(c, unzip<0>(first, second)), put(c + p.c_stride, unzip<1>(first, second));
    } else {
      put(c, first);
    }
  }
}

template <Lanes kForm, int kVectors, int kHeight>
__attribute__((flatten)) void multiply_tiles(const Panel p, Range rows) {
  for (Index row = rows.begin; row < rows.end; row += kHeight) {
    Floats sums[kHeight][kVectors];
    const float* a[kHeight];
    IPU_UNROLL
    for (int r = 0; r < kHeight; ++r) {
      a[r] = p.a + p.a_rows[row + r];
      asm("" : "+r"(a[r]));  // Or the compiler keeps `p.a` apart, and runs out of registers.
      IPU_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = Floats{};
    }

    const float* b = p.b;
    Lookahead::Cursor ahead = p.lookahead->take(p.depth, std::max(4, kHeight * kVectors / 2));
    for (const Index *k = p.a_depth, *end = k + p.depth; k != end; ++k, b += p.b_stride) {
      ahead.fetch();
      Floats factors[kVectors];
      IPU_UNROLL
      for (int v = 0; v < kVectors; ++v) factors[v] = load(b + v * kLanes);
      IPU_UNROLL
      for (int r = 0; r < kHeight; ++r) {
        IPU_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] += load_a<kForm>(a[r] + *k, v) * factors[v];
      }
    }

    IPU_UNROLL
    for (int r = 0; r < kHeight; ++r) store_row<kForm>(p.c + p.c_rows[row + r], sums[r], p);
  }
}

// Covers the rows with the tallest tiles, and what remains with shorter ones.
template <Lanes kForm, int kVectors, int kHeight = tile_height(kVectors)>
void multiply_rows(const Panel& p, Range rows) {
  const Index last = rows.end - rows.size() % kHeight;
  if (rows.begin < last) multiply_tiles<kForm, kVectors, kHeight>(p, {rows.begin, last});
  if constexpr (kHeight > 1) {
    constexpr int kShorter = kHeight > 4 ? 4 : kHeight / 2;
    if (last < rows.end) multiply_rows<kForm, kVectors, kShorter>(p, {last, rows.end});
  }
}

template <Lanes kForm, int kVectors = kPanelVectors>
void multiply_panel(const Panel& p) {
  if constexpr (kVectors > 1) {
    const Index narrower = (kVectors - 1) * columns_per_vector(kForm);
    if (p.width <= narrower) return multiply_panel<kForm, kVectors - 1>(p);
  }
  multiply_rows<kForm, kVectors>(p, {0, p.rows});
}

inline void multiply(Lanes form, const Panel& p) {
  switch (form) {
    case Lanes::kOne: return multiply_panel<Lanes::kOne>(p);
    case Lanes::kByColumn: return multiply_panel<Lanes::kByColumn>(p);
    case Lanes::kDepthPairs: return multiply_panel<Lanes::kDepthPairs>(p);
    case Lanes::kRowPairs: return multiply_panel<Lanes::kRowPairs>(p);
  }
}

// Divides `columns` into panels of nearly equal width, and calls `fn` with each.
template <class Fn>
void for_panels(Lanes form, Range columns, Fn fn) {
  const Index step = columns_per_vector(form), vectors = ceil_div(columns.size(), step);
  const Index count = ceil_div(vectors, kPanelVectors);
  const auto edge = [&](Index i) { return columns.begin + ceil_div(vectors * i, count) * step; };
  for (Index i = 0; i < count; ++i) fn(Range{edge(i), std::min(edge(i + 1), columns.end)});
}

}  // namespace ipu
