"""XLA's options for a program on the CPU."""

from typing import Any

import jax
from jax.extend.core import primitives

from ipu_ops.lowering.bodies import Body, contains

# The option is experimental and XLA refuses one that it does not know, so it is given only to the
# releases that were measured.
_HAS_LIBRARY_CHOICE = jax.__version_info__ < (0, 13)


def compiler_options(jaxpr: Any) -> dict[str, Any]:
    convolves = contains(Body.of(jaxpr).eqns, [primitives.conv_general_dilated_p])
    return convolution_options() if convolves else {}


def convolution_options() -> dict[str, Any]:
    """Returns XLA options that run convolutions with Eigen, which is faster than YNNPACK."""
    if not _HAS_LIBRARY_CHOICE:
        return {}
    kept = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
    return {"xla_cpu_experimental_ynn_fusion_type": kept}
