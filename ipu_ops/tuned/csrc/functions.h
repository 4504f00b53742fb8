// Elementary functions of vectors, to a few units in the last place. A NaN gives a NaN.
#pragma once

#include <cmath>
#include <limits>

#include "vectors.h"

namespace ipu {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int32_t kSignBit = std::numeric_limits<int32_t>::min();

// A truth value is held as 0 or 1.
IPU_INLINE Floats truth(Ints mask) { return mask ? splat(1) : splat(0); }

IPU_INLINE Floats maximum(Floats a, Floats b) { return a != a ? a : a > b ? a : b; }
IPU_INLINE Floats minimum(Floats a, Floats b) { return a != a ? a : a < b ? a : b; }
IPU_INLINE Floats magnitude(Floats x) { return Floats(Ints(x) & ~kSignBit); }
IPU_INLINE Floats with_sign_of(Floats x, Floats size) {
  return Floats((Ints(x) & kSignBit) | Ints(size));
}

IPU_INLINE Floats within(float low, Floats x, float high) {
  x = splat(low) > x ? splat(low) : x;
  return splat(high) < x ? splat(high) : x;
}

IPU_INLINE Floats square_root(Floats x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(-1, x);
#else
  return _mm256_sqrt_ps(x);
#endif
}

// The coefficients start with the constant term.
template <class... Rest>
IPU_INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0)
    return splat(first);
  else
    return polynomial(x, rest...) * x + first;
}

// ln 2 as a short part, whose products with exponents are exact, and the rest.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

// exp(x) = 2^n (1 + excess), for an `x` of moderate size.
struct Exponential {
  Ints n;
  Floats whole, excess;  // `whole` is n.

  IPU_INLINE explicit Exponential(Floats x) {
    constexpr float kRounder = 3 << 22;  // Added to a float, it leaves the nearest integer.
    const Floats shifted = x * 1.44269504f + kRounder;
    whole = shifted - kRounder;
    const Floats r = x - whole * kLn2High - whole * kLn2Low;
    n = Ints(shifted) - Ints(splat(kRounder));
    excess =
        r + r * r * polynomial(r, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f);
  }
};

IPU_INLINE Floats power_of_two(Ints n) { return Floats((n + 127) << 23); }

IPU_INLINE Floats exponential(Floats x) {
  const Exponential e(within(-104, x, 89));
#if defined(__AVX512F__)
  return _mm512_maskz_scalef_ps(-1, 1 + e.excess, e.whole);
#else
  const Ints half = e.n >> 1;  // 2^n itself may not be a float.
  return (1 + e.excess) * power_of_two(half) * power_of_two(e.n - half);
#endif
}

// For an `x` below 88.
IPU_INLINE Floats moderate_expm1(Floats x) {
  const Exponential e(x);
  const Floats scale = power_of_two(e.n);
  return e.excess * scale + (scale - 1);
}

IPU_INLINE Floats exponential_minus_one(Floats x) {
  return x > 20 ? exponential(x) : moderate_expm1(within(-20, x, 20));
}

IPU_INLINE Floats hyperbolic_tangent(Floats x) {
  const Floats e = moderate_expm1(within(0, magnitude(x + x), 20));
  return with_sign_of(x, magnitude(e / (e + 2)));
}

IPU_INLINE Floats logistic(Floats x) { return 1 / (1 + exponential(-x)); }

IPU_INLINE Floats logarithm(Floats x) {
  // x = 2^n m with m near 1, and ln m = 2 atanh s.
  const Ints n = (Ints(magnitude(x)) - Ints(splat(0.70710678f))) >> 23;
  const Floats m = Floats(Ints(x) - (n << 23)), whole = __builtin_convertvector(n, Floats);
  const Floats s = (m - 1) / (m + 1), squared = s * s;
  const Floats rest = s * squared * polynomial(squared, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f);
  const Floats result = whole * kLn2High + (2 * s + (rest + whole * kLn2Low));
  return x > 0 ? (x < kInfinity ? result : x) : x == 0 ? splat(-kInfinity) : splat(NAN);
}

IPU_INLINE Floats logarithm_of_one_plus(Floats x) {
  const Floats sum = 1 + x;  // The quotient below undoes the rounding of this sum.
  return (sum == 1) | (sum == kInfinity) ? x : logarithm(sum) * (x / (sum - 1));
}

IPU_INLINE Floats complementary_error(Floats x) {
  // A least-squares fit of erfc(a) exp(a²) / t, with a relative error of 5e-8 up to a = 10.4.
  const Floats a = within(0, magnitude(x), 10.4f), t = 2 / (2 + a);
  const Floats fit =
      polynomial(t, 0.282081962f, 0.282461196f, 0.242423221f, 0.205592886f, -0.0339713842f,
                 0.289376974f, -0.497607827f, 0.289832979f, -0.0601900592f);
  const Floats tail = exponential(-a * a) * t * fit;
  return x < 0 ? 2 - tail : tail;
}

IPU_INLINE Floats error_function(Floats x) {
  const Floats a = magnitude(x);
  const Floats series = polynomial(x * x, 1, -1 / 3.f, 1 / 10.f, -1 / 42.f, 1 / 216.f, -1 / 1320.f);
  return a < 0.5f ? 1.12837917f * x * series : with_sign_of(x, 1 - complementary_error(a));
}

}  // namespace ipu
