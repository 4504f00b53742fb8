"""Checkpoints for programs that use no estimator."""

import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any

from ipu_estimator.checkpoints import bookkeeping
from ipu_estimator.checkpoints.directory import is_directory, read_at
from ipu_estimator.checkpoints.layout import holds_other_files, with_ending
from ipu_estimator.checkpoints.listing import LISTING
from ipu_estimator.checkpoints.names import family_of
from ipu_estimator.checkpoints.state import to_arrays, to_state
from ipu_estimator.checkpoints.storage import Checkpoint
from ipu_estimator.checkpoints.writes import Write
from ipu_estimator.global_step import GLOBAL_STEP
from ipu_ops import Variable, errors
from ipu_ops.extend import Snapshot, Stored, current_store, hosts
from ipu_ops.files import AnyPath, PathLike, RemotePath, as_path, hide_secrets

# The folders that this process has restored from, and the paths that it has saved to.
_resumed: set[AnyPath] = set()
_started: set[AnyPath] = set()


class Saver:
    """Saves and restores variables, in the format of an estimator's checkpoints.

    >>> import tempfile
    >>> from pathlib import Path
    >>> from ipu_ops import VariableStore, get_variable
    >>> with tempfile.TemporaryDirectory() as folder, VariableStore():
    ...     w = get_variable("w", initializer=1.0)
    ...     prefix = Saver().save(None, f"{folder}/net", global_step=3)
    ...     _ = w.assign(2.0)
    ...     Saver().restore(None, prefix)
    >>> print(Path(prefix).name, w.numpy())
    net-3 1.0

    Args:
        var_list: Variables, or a dict of them by their names in the checkpoint. By default, the
            variables and the random stream of the `VariableStore` that is current at each call.
        max_to_keep: How many of the newest checkpoints of each path to keep; 0 or `None` for all.
            Checkpoints from an earlier process are deleted only if this process has restored from
            their folder.
    """

    def __init__(
        self,
        var_list: Iterable[Variable] | Mapping[str, Variable] | None = None,
        max_to_keep: int | None = 5,
    ) -> None:
        if operator.index(max_to_keep or 0) < 0:
            raise ValueError(f"`max_to_keep` cannot be negative, got {max_to_keep}.")
        self._variables = None if var_list is None else _by_name(var_list)
        self._max_to_keep = max_to_keep

    def save(self, session: Any, path: PathLike, global_step: Any = None) -> str:
        """Writes a checkpoint and returns its prefix: `path`, plus `-<global_step>` if given.

        Args:
            session: Not used. Pass `None`.
            global_step: An integer, or a variable that holds one.
        """
        Snapshot.require_host("`Saver.save`")
        if not isinstance(path, str | os.PathLike | RemotePath):
            raise TypeError(f"`path` cannot be {path!r:.80}. Write `save(None, path, step)`.")
        given = str(path) if isinstance(path, RemotePath) else os.fspath(path)
        base, text = as_path(given), hide_secrets(given)
        if os.path.basename(text) in ("", ".", ".."):  # noqa: PTH119 (Path drops a last slash)
            raise ValueError(f"`path` must end in a name, as in 'folder/model', got {text!r}.")
        step = None if global_step is None else _step(global_step)
        ending = "" if step is None else f"-{step}"
        prefix = with_ending(base, ending)
        text = str(prefix) if isinstance(prefix, RemotePath) else text + ending
        if prefix.name == LISTING:
            raise ValueError(
                f"{text!r} is the file that lists a folder's checkpoints. Choose another name, "
                "or give a `global_step`."
            )
        with hosts.failing_together():
            if holds_other_files(prefix):
                raise ValueError(f"{text!r} is a folder. Add a name, as in '{text}/model'.")
        text, target = hosts.from_chief((text, str(prefix.parent.resolve() / prefix.name)))
        source = current_store() if self._variables is None else self._variables
        with Snapshot.borrowed(source) as state:
            self._write(_checkpoint(state, step), as_path(target))
        return text

    def restore(self, session: Any, prefix: PathLike) -> None:
        """Loads the saved value of every variable. If it raises, no variable has changed.

        With no `var_list`, variables that are created later also get their saved values.

        Raises:
            errors.NotFoundError: There is no such checkpoint, or it lacks a variable.
            errors.InvalidArgumentError: The checkpoint is damaged, or a variable has another shape
                or a dtype that cannot hold the saved value.
        """
        Snapshot.require_host("`Saver.restore`")
        if prefix is None:
            raise ValueError("`prefix` is None, as `latest_checkpoint` is when it finds none.")
        source = as_path(prefix, "prefix").absolute()
        state, store = to_state(read_at(source)), current_store()
        variables = store.variables if self._variables is None else self._variables
        for name, variable in variables.items():
            _check_fits(variable, state.variables.get(name), f"{name!r} in {source}")
        state.restore(store if self._variables is None else self._variables)
        _resumed.add((source if is_directory(source) else source.parent).resolve())

    def _write(self, checkpoint: Checkpoint, prefix: AnyPath) -> None:
        family = prefix.parent / family_of(prefix.name)
        Write(
            prefix,
            checkpoint,
            in_background=False,
            keep_max=self._max_to_keep,
            keep_every_n_hours=None,
            is_new_run=prefix.parent not in _resumed and family not in _started,
        ).finish()
        _started.add(family)


def _checkpoint(state: Snapshot, step: int | None) -> Checkpoint:
    values = state.variables
    if not values:
        raise ValueError(
            "There are no variables to save. A layer makes its own when it is first called."
        )
    if step is None:
        step = int(values[GLOBAL_STEP].first) if GLOBAL_STEP in values else 0
    extras = {} if state.draws is None else {"random_draws": state.draws.array.tolist()}
    return Checkpoint(step, *to_arrays(state), extras | bookkeeping.record(state))


def _by_name(var_list: Any) -> dict[str, Variable]:
    is_named = isinstance(var_list, Mapping)
    is_single = isinstance(var_list, Variable)
    items = [] if is_single else list(var_list.values() if is_named else var_list)
    if is_single or not all(isinstance(item, Variable) for item in items):
        raise TypeError(f"`var_list` must be a list or dict of variables, got {var_list!r:.80}.")
    if is_named:
        if not all(isinstance(name, str) for name in var_list):
            raise TypeError(f"The keys of `var_list` must be names, got {list(var_list)!r:.80}.")
        return dict(var_list)
    variables = {variable.name: variable for variable in items}
    if len(variables) < len(set(items)):
        raise ValueError("`var_list` has two variables of one name. Pass a dict to name them.")
    return variables


def _step(value: Any) -> int:
    try:
        step = operator.index(value)
    except TypeError as error:
        raise TypeError(f"`global_step` must be an integer, got {value!r:.80}.") from error
    if step < 0:
        raise ValueError(f"`global_step` cannot be negative, got {step}.")
    return step


def _check_fits(variable: Variable, saved: Stored | None, label: str) -> None:
    if saved is None and not Snapshot.is_optional(variable):
        message = f"There is no variable {label}. Choose those to restore with `var_list`."
        raise errors.NotFoundError(message)
    if saved is not None and saved.shape != variable.shape:
        message = f"Variable {label} has shape {saved.shape}, not {variable.shape}."
        raise errors.InvalidArgumentError(message)
