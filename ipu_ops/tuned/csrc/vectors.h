// The widest vector of the instruction set that the library is compiled for.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#define IPU_INLINE inline __attribute__((always_inline))
#define IPU_UNROLL _Pragma("GCC unroll 16")

namespace ipu {

using Index = int64_t;

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#else
constexpr int kLanes = 8, kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

constexpr Index ceil_div(Index n, Index d) { return (n + d - 1) / d; }
constexpr Index round_up(Index n, Index d) { return ceil_div(n, d) * d; }

// The size of the parts when `n` is cut into as few equal parts of at most `most` as possible.
constexpr Index even_part(Index n, Index most) { return ceil_div(n, ceil_div(n, most)); }

IPU_INLINE Floats splat(float x) { return x - Floats{}; }

// Repeats two neighbouring floats.
IPU_INLINE Floats splat_pair(const float* from) {
  using Pairs = int64_t __attribute__((vector_size(4 * kLanes)));
  int64_t pair;
  std::memcpy(&pair, from, sizeof pair);
  return Floats(Pairs{} + pair);
}

IPU_INLINE Floats load(const float* from) {
  typedef Floats Unaligned __attribute__((aligned(4)));
  return *reinterpret_cast<const Unaligned*>(from);
}

IPU_INLINE void store(float* to, Floats x) {
  typedef Floats Unaligned __attribute__((aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = x;
}

template <int... kLane>
constexpr Ints lane_numbers(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}
constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>{};

// True in the first `n` lanes.
IPU_INLINE Ints first_lanes(Index n) { return lane_numbers(kEachLane) < int32_t(n); }

// These touch only the first `n` floats, and load zeros into the other lanes. AddressSanitizer does
// not see masked instructions, so it gets the plain form.
#if defined(__SANITIZE_ADDRESS__)
inline Floats load(const float* from, Index n) {
  Floats x{};
  std::memcpy(&x, from, 4 * n);
  return x;
}
inline void store(float* to, Floats x, Index n) { std::memcpy(to, &x, 4 * n); }
#elif defined(__AVX512F__)
IPU_INLINE Floats load(const float* from, Index n) {
  return _mm512_maskz_loadu_ps((1u << n) - 1, from);
}
IPU_INLINE void store(float* to, Floats x, Index n) { _mm512_mask_storeu_ps(to, (1u << n) - 1, x); }
#else
IPU_INLINE Floats load(const float* from, Index n) {
  return _mm256_maskload_ps(from, __m256i(first_lanes(n)));
}
IPU_INLINE void store(float* to, Floats x, Index n) {
  if (n == kLanes) return store(to, x);  // A masked store is slow on AMD's processors.
  _mm256_maskstore_ps(to, __m256i(first_lanes(n)), x);
}
#endif

inline void fill(float* to, float x, Index n) {
  Index i = 0;
  for (; i + kLanes <= n; i += kLanes) store(to + i, splat(x));
  if (i < n) store(to + i, splat(x), n - i);
}

// Copies `n` floats that lie `stride` apart.
IPU_INLINE void copy(float* to, const float* from, Index n, Index stride = 1) {
  if (stride == 0) return fill(to, *from, n);
  Index i = 0;
  if (stride != 1) {
    for (; i < n; ++i) to[i] = from[i * stride];
    return;
  }
  for (; i + kLanes <= n; i += kLanes) store(to + i, load(from + i));
  if (i < n) store(to + i, load(from + i, n - i), n - i);
}

// Gives lane `i` the lane `Pick::of(i)` of `a` followed by `b`.
template <class Pick, int... kLane>
IPU_INLINE Floats shuffle(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::of(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{Pick::of(kLane)...});
#endif
}

template <int kHalf>
struct Zip {
  static constexpr int of(int lane) { return kHalf * kLanes / 2 + lane / 2 + lane % 2 * kLanes; }
};

template <int kParity>
struct Unzip {
  static constexpr int of(int lane) { return 2 * lane + kParity; }
};

// Alternates between the lanes of one half of `a` and of `b`.
template <int kHalf>
IPU_INLINE Floats zip(Floats a, Floats b) {
  return shuffle<Zip<kHalf>>(a, b, kEachLane);
}

// Takes every other lane of `a` followed by `b`.
template <int kParity>
IPU_INLINE Floats unzip(Floats a, Floats b) {
  return shuffle<Unzip<kParity>>(a, b, kEachLane);
}

template <int kBit>
struct Partner {
  static constexpr int of(int lane) { return lane ^ kBit; }
};

// Combines all lanes by `fn`, as a tree.
template <int kBit = kLanes / 2, class Fn>
IPU_INLINE float fold_lanes(Floats x, Fn fn) {
  x = fn(x, shuffle<Partner<kBit>>(x, x, kEachLane));
  if constexpr (kBit > 1) return fold_lanes<kBit / 2>(x, fn);
  return x[0];
}

template <int kBit, bool kHigh>
struct Exchange {
  static constexpr int of(int lane) {
    return (lane & kBit ? kLanes : 0) + (kHigh ? lane | kBit : lane & ~kBit);
  }
};

// Transposes a square, by exchanging one bit of the row's and the lane's number at a time.
template <int kBit = 1>
IPU_INLINE void transpose(Floats (&rows)[kLanes]) {
  IPU_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i & kBit) continue;
    const Floats a = rows[i], b = rows[i | kBit];
    rows[i] = shuffle<Exchange<kBit, false>>(a, b, kEachLane);
    rows[i | kBit] = shuffle<Exchange<kBit, true>>(a, b, kEachLane);
  }
  if constexpr (2 * kBit < kLanes) transpose<2 * kBit>(rows);
}

}  // namespace ipu
