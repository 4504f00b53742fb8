"""Files in local folders and at fsspec URLs, and writes that a crash cannot leave half done.

`as_path` turns what a user gave into a `pathlib.Path` or a `RemotePath`. The two have the same
methods, and the functions here take either.
"""

from ipu_ops.files.operations import (
    ABSENT,
    copy_file,
    files_under,
    folders_in,
    local_copy,
    names_in,
    opened,
    read_range,
    remove_tree,
    replace_file,
    replacing,
    staged,
    sync,
)
from ipu_ops.files.paths import AnyPath, PathLike, absolute_path, as_path, local_path, relative_name
from ipu_ops.files.remote import RemotePath
from ipu_ops.files.urls import hide_secrets

__all__ = [
    "ABSENT",
    "AnyPath",
    "PathLike",
    "RemotePath",
    "absolute_path",
    "as_path",
    "copy_file",
    "files_under",
    "folders_in",
    "hide_secrets",
    "local_copy",
    "local_path",
    "names_in",
    "opened",
    "read_range",
    "relative_name",
    "remove_tree",
    "replace_file",
    "replacing",
    "staged",
    "sync",
]
