"""Checkpoint files: atomic writes, checked reads and rotation.

```
checkpoint                which checkpoints are kept, and which is the latest
model.ckpt-7.index        JSON: the step, other state, each variable's shape, and the data id
model.ckpt-7/<data id>/   the bytes of all variables
```

A checkpoint's prefix is its path without `.index`. Each write stores its data in a folder with a
new random name, the data id, and then renames the new index over the old. An interrupted write
therefore never damages an existing checkpoint.
"""

from ipu_estimator.checkpoints.claims import claim_folder
from ipu_estimator.checkpoints.directory import (
    latest_checkpoint,
    read_at,
    read_newest,
    read_newest_together,
    write_checkpoint,
    write_in_background,
)
from ipu_estimator.checkpoints.locks import training_lock
from ipu_estimator.checkpoints.names import checkpoint_name
from ipu_estimator.checkpoints.storage import Checkpoint, checkpoint_stamp, read_checkpoint

__all__ = [
    "Checkpoint",
    "checkpoint_name",
    "checkpoint_stamp",
    "claim_folder",
    "latest_checkpoint",
    "read_at",
    "read_checkpoint",
    "read_newest",
    "read_newest_together",
    "training_lock",
    "write_checkpoint",
    "write_in_background",
]
