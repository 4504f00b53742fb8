"""The size and form of a batch."""

from typing import Any

from ipu_ops.runtime import ElementSpec


def examples_in(spec: ElementSpec) -> int:
    """The size of a batch: the leading dimension of its first array that has one."""
    return next((leaf.shape[0] for leaf in spec.leaves if leaf.shape), 1)


def check_batch(found: ElementSpec, full: ElementSpec) -> None:
    """Raises unless an element differs from a full one in its batch size alone."""

    def form(spec: ElementSpec) -> Any:
        return spec.tree, [(leaf.ndim, leaf.shape[1:], leaf.dtype) for leaf in spec.leaves]

    if form(found) != form(full):
        raise ValueError(
            f"The data's elements must have static shapes and dtypes, apart from a short batch, "
            f"but {full} is followed by {found}. Pad or cast them to one form."
        )
