import jax
import pytest

from ipu_ops import tuned
from ipu_ops.tuned import build, library


@pytest.fixture(scope="session")
def libraries():
    """Every library of kernels that this processor can run."""
    if not tuned.is_available(jax.default_backend()):
        pytest.skip("the kernels are not in use")
    return [library.load(build.folder() / f"{name}.so") for name in library.instruction_sets()]
