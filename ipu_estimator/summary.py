"""TensorBoard summaries, from a `model_fn` or a `host_call`.

In a `model_fn` they are recorded inside the device loop, on the first step of each `train` call and
every `save_summary_steps` after it, and labelled with the step's number. Evaluation and prediction
ignore them. In a `host_call`, every call writes its summary.
"""

from typing import Any

from ipu_estimator.summaries.recording import current_recorder
from ipu_ops.arrays import as_array
from ipu_ops.extend import Op

__all__ = ["histogram", "image", "scalar"]


def scalar(name: str, value: Any) -> Op:
    """Records one number: the mean of `value` over the replicas."""
    array = as_array(value)
    if array.size != 1:
        raise ValueError(
            f"The scalar summary {name!r} needs one number, got shape {array.shape}. Reduce it, "
            "or use `summary.histogram`."
        )
    return _record("scalar", name, array.reshape(()))


def histogram(name: str, value: Any) -> Op:
    """Records the distribution of the elements of `value` on all replicas."""
    return _record("histogram", name, as_array(value))


def image(name: str, value: Any, max_outputs: int = 3) -> Op:
    """Records replica 0's `[H, W]` or `[H, W, C]` image, or images from an `[N, H, W, C]` batch.

    Only the first `max_outputs` images of a batch are recorded. Float pixels range from 0 to 1, and
    integer pixels from 0 to 255.
    """
    array = as_array(value)
    if array.ndim not in (2, 3, 4) or (array.ndim > 2 and array.shape[-1] not in (1, 3, 4)):
        raise ValueError(
            f"The image summary {name!r} needs shape [H, W], [H, W, C] or [N, H, W, C] with C of "
            f"1, 3 or 4, got {array.shape}."
        )
    if max_outputs < 1:
        raise ValueError(f"`max_outputs` must be at least 1, got {max_outputs}.")
    return _record("image", name, array[:max_outputs] if array.ndim == 4 else array)


def _record(kind: str, name: str, value: Any) -> Op:
    if not isinstance(name, str):
        raise TypeError(f"A summary takes its name first, as a string, got {name!r:.60}.")
    if (recorder := current_recorder()) is None:
        raise RuntimeError(f"`summary.{kind}` works only in a `model_fn` or a `host_call`.")
    recorder.summarize(kind, name, value)
    return Op()
