"""Checkpoint files: atomic writes, checked reads and rotation.

```
checkpoint                which checkpoints are kept, and which is the latest
model.ckpt-7.index        JSON: the step, other state, each variable's shape, and the data id
model.ckpt-7/<data id>/   an Orbax tree, with an array for each variable
```

A checkpoint's prefix is its path without `.index`. Each write stores its data in a folder with a
new random name, the data id, and then replaces the index. An interrupted write therefore never
damages an existing checkpoint.

TensorFlow's checkpoints are a second format for the files of one checkpoint: see `bundles`.
"""
