"""Saves a checkpoint from every process of a job, at once or while training goes on."""

import dataclasses
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any

import jax
import numpy as np

from ipu_estimator.checkpoints import changes, directory, locks
from ipu_estimator.checkpoints.contents import Checkpoint
from ipu_estimator.checkpoints.encoding import EncodedCheckpoint
from ipu_estimator.checkpoints.storage import encode
from ipu_ops.extend import hosts
from ipu_ops.files import AnyPath


class Write:
    """A save in progress. Every process must make it, and call `poll` and `finish` in step.

    In a job of several processes a save has two stages: each process writes its share of the data,
    and then process 0 writes the index. The processes talk only inside these calls, and never on a
    background thread, where their messages could cross those of the training steps.

    Args:
        in_background: Copy this process's share from the devices, and write on a thread. Otherwise
            nothing is copied, and no program may run until `finish` has returned.
        options: As for `write_checkpoint`.
    """

    def __init__(
        self, prefix: AnyPath, checkpoint: Checkpoint, *, in_background: bool, **options: Any
    ) -> None:
        self.prefix, self._in_background, self._options = prefix, in_background, options
        self._is_sharing = hosts.count() > 1 and checkpoint.bundle is None
        self.is_complete = False
        self._work: futures.Future[Any] | None = None
        locks.await_write(prefix.parent)
        if checkpoint.bundle is not None:
            self._commit(encode(_on_host(checkpoint)))
            return
        self._encoded = encoded = EncodedCheckpoint(checkpoint, is_shared=self._is_sharing)
        if in_background:
            encoded.detach()
        if not self._is_sharing:
            self._commit(encoded)
            return
        with hosts.failing_together():
            if hosts.is_chief():
                directory.reserve(prefix, encoded)
        self._start(self._store_share)

    def poll(self) -> bool:
        """Moves on if every process is ready to, and returns whether the checkpoint is complete."""
        while self._work and not any(hosts.highest(not self._work.done())):
            self._end_stage(self._work)
        return self.is_complete

    def finish(self) -> None:
        """Waits until the checkpoint is complete. If any process fails, all of them raise."""
        while self._work:
            self._end_stage(self._work)

    def leave(self) -> None:
        """Waits for this process's thread without the other processes, which may have failed."""
        work, self._work = self._work, None
        if work:
            work.result()
            self.is_complete = not self._is_sharing

    def _end_stage(self, work: futures.Future[Any]) -> None:
        futures.wait([work])
        self._work, was_sharing, self._is_sharing = None, self._is_sharing, False
        if not was_sharing:
            with hosts.failing_together():
                work.result()
            self.is_complete = True
            return
        try:
            with hosts.failing_together():
                checksums = work.result()
        except Exception:
            if hosts.is_chief():
                changes.discard(self.prefix, self._encoded.data_id)
            raise
        self._encoded.shares = hosts.exchange(checksums)
        self._commit(self._encoded)

    def _store_share(self) -> dict[str, int]:
        with directory.write_errors(self.prefix):
            if not hosts.is_chief():  # Process 0 then reports a folder that is not shared.
                self._encoded.make_folders(self.prefix)
            return self._encoded.store_share(self.prefix)

    def _commit(self, encoded: Any) -> None:
        if not hosts.is_chief():
            self._start(lambda: None)
            return
        work = self._start(lambda: directory.write_encoded(self.prefix, encoded, **self._options))
        locks.announce_write(self.prefix.parent, work)

    def _start(self, job: Callable[[], Any]) -> futures.Future[Any]:
        self._work = work = futures.Future[Any]()

        def run() -> None:
            try:
                work.set_result(job())
            except BaseException as error:
                work.set_exception(error)

        if self._in_background:  # An executor would refuse the work once the main thread has ended.
            threading.Thread(target=run, name="ipu-checkpoint", daemon=False).start()
        else:
            run()
        return work


def _on_host(checkpoint: Checkpoint) -> Checkpoint:
    variables = {
        name: np.array(hosts.gather(value)) if isinstance(value, jax.Array) else value
        for name, value in checkpoint.variables.items()
    }
    return dataclasses.replace(checkpoint, variables=variables)
