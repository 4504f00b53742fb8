import functools
import gc
import os
import random
import signal
import sys
from unittest import mock

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# The tests spend their time compiling programs that run for microseconds.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1",
)
# Workers and subprocesses share a GPU, so none may take most of its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")
os.environ["KERAS_BACKEND"] = "jax"  # For Keras 3. TensorFlow's tests use `tf_keras`.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import jax
import pytest
from hypothesis import HealthCheck, settings

import ipu_ops
from ipu_ops.execution import executable, kernel

# A job that a shell starts in the background ignores Ctrl-C, which some tests press.
signal.signal(signal.SIGINT, signal.default_int_handler)
gc.set_threshold(30_000)  # Most of what tracing allocates stays in a cache.
os.fsync = lambda _descriptor: None  # No test cuts the power.

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")

# XLA's older emitter compiles in half the time. The XLA of TensorFlow or of another JAX may abort
# on the flag, so it is set only while this one reads its flags.
HAS_OLD_EMITTER = jax.__version_info__[:2] == (0, 10) and bool(os.environ["XLA_FLAGS"])
if HAS_OLD_EMITTER:
    flags = f"{os.environ['XLA_FLAGS']} --xla_cpu_use_fusion_emitters=false"
    with mock.patch.dict(os.environ, XLA_FLAGS=flags):
        jax.jit(abs)(0)

if jax.default_backend() != "cpu":  # A GPU's default keeps only three digits of each factor.
    jax.config.update("jax_default_matmul_precision", "highest")


def pytest_configure(config):
    config.pluginmanager.import_plugin("keras_versions")  # It must also cover the doctests.


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would go through all of TensorFlow's and JAX's modules.


def call_on_large_stack(fn):
    """Calls `fn` from a frame so large that CPython's block for it holds all deeper frames too.

    Its usual block has 16 KB, and is mapped and unmapped by every call that crosses into it.
    """
    return fn()


call_on_large_stack.__code__ = call_on_large_stack.__code__.replace(co_stacksize=2**15)


def pytest_runtest_setup(item):
    item.runtest = functools.partial(call_on_large_stack, item.runtest)


@pytest.fixture(autouse=True)
def fresh_system():
    random.seed(0)  # Keras draws the seeds of its initializers from it.
    with ipu_ops.VariableStore():
        yield
    ipu_ops.utils.reset_ipu_configuration()
    if (eager := sys.modules.get("tensorflow.python.eager.context")) and eager.context_safe():
        if eager.global_seed() is not None:
            eager.set_global_seed(None)
        if keras := sys.modules.get("tf_keras.src.backend"):
            keras._SEED_GENERATOR.generator = None


@pytest.fixture(scope="module")
def quick_collections():
    """Keeps `gc.collect()` from going through all that earlier tests have left in caches."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=[1, 4], ids=["folded", "sharded"])
def devices(request):
    """The number of JAX devices: all replicas on one, or spread over four."""
    return request.param


@pytest.fixture
def default_emitter(monkeypatch):
    """Compiles programs as users' are, for a test whose outcome depends on XLA's emitter."""
    if HAS_OLD_EMITTER:
        options, default = kernel.compiler_options, {"xla_cpu_use_fusion_emitters": True}
        monkeypatch.setattr(kernel, "compiler_options", lambda jaxpr: options(jaxpr) | default)
    executable._cached_executable.cache_clear()  # Equal programs would share their kernels.
    yield
    executable._cached_executable.cache_clear()
