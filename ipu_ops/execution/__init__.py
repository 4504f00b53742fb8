"""Runs a traced program as compiled kernels, with the host moving data between them.

A loop of training steps reaches XLA in this order:

1. `executable.py`: `executable_for` looks the trace up in a cache. Calling the `Executable` puts
   the program's variables, called cells, on the devices and calls its `Plan`.
2. `plan.py`: the `Plan` runs a list of host steps. A loop with feeds is one `ChunkedLoop` step.
3. `steps.py`: the `ChunkedLoop` takes the batches for a chunk of iterations from the infeeds, and
   calls its `Kernel` once for each chunk.
4. `kernel.py`: the `Kernel` is one `jax.jit` function, compiled on first use. It calls XLA, stores
   the cells' new values, advances the infeeds and passes the results to the outfeeds.

`pipeline.py` adds a host step for pipelines over several devices, and `lockstep.py` runs replicas
whose batches differ in shape. `direct.py` repeats a run that is only one call of a kernel.
"""
