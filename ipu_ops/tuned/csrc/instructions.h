// The operations of a program. `assembly.py` refers to them by name.
#pragma once

#include "functions.h"

namespace ipu {

// The elementwise operations, under the names of JAX's primitives where they have one.
#define IPU_ELEMENTWISE(X)                             \
  X(copy, 1, a)                                        \
  X(neg, 1, -a)                                        \
  X(abs, 1, magnitude(a))                              \
  X(sign, 1, a > 0 ? splat(1) : a < 0 ? splat(-1) : a) \
  X(square, 1, (a * a))                                \
  X(sqrt, 1, square_root(a))                           \
  X(rsqrt, 1, 1 / square_root(a))                      \
  X(exp, 1, exponential(a))                            \
  X(expm1, 1, exponential_minus_one(a))                \
  X(log, 1, logarithm(a))                              \
  X(log1p, 1, logarithm_of_one_plus(a))                \
  X(tanh, 1, hyperbolic_tangent(a))                    \
  X(logistic, 1, logistic(a))                          \
  X(erf, 1, error_function(a))                         \
  X(erfc, 1, complementary_error(a))                   \
  X(is_finite, 1, truth(magnitude(a) < kInfinity))     \
  X(add, 2, a + b)                                     \
  X(sub, 2, a - b)                                     \
  X(mul, 2, (a * b))                                   \
  X(div, 2, a / b)                                     \
  X(max, 2, maximum(a, b))                             \
  X(min, 2, minimum(a, b))                             \
  X(eq, 2, truth(a == b))                              \
  X(ne, 2, truth(a != b))                              \
  X(lt, 2, truth(a < b))                               \
  X(le, 2, truth(a <= b))                              \
  X(gt, 2, truth(a > b))                               \
  X(ge, 2, truth(a >= b))                              \
  X(mask, 2, a != 0 ? b : splat(0))                    \
  X(multiply_add, 3, (a * b + c))                      \
  X(clamp, 3, minimum(maximum(a, b), c))               \
  X(select_n, 3, a != 0 ? c : b)

// The others, with what their arguments `a`, `b` and `c` are.
#define IPU_STRUCTURAL(X)                                               \
  X(constant)   /* a: the bits of a float */                            \
  X(scalar)     /* a: an access that is the same for all elements */    \
  X(load)       /* a: an access */                                      \
  X(product)    /* The tile of the product that precedes the program */ \
  X(spread)     /* a: one value for each row, to repeat along it */     \
  X(reduce_sum) /* a: what to reduce along each row */                  \
  X(reduce_max)                                                         \
  X(sum_columns) /* a: what to sum. b: which of the column sums */

#define IPU_ENUMERATOR(name, ...) name,
enum class Op : Index { IPU_ELEMENTWISE(IPU_ENUMERATOR) IPU_STRUCTURAL(IPU_ENUMERATOR) };

// How much of an elementwise result is stored, for instructions other than the next.
enum class Kept : Index { kNothing, kStrip, kTile };

struct Instruction {
  Op op;
  Index target, a, b, c;  // Registers or -1, unless the operation says otherwise.
  Index per_row;          // Whether the target has one value for each row, or for each element.
  Index output;           // The access that the result is stored by, or -1.
  Index held;             // Which of the operands is the previous instruction's result, or -1.
  Kept kept;
  Index is_last;  // Whether it ends a run of instructions of one kind.
};

}  // namespace ipu
