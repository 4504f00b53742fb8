import mmap
import platform
from pathlib import Path

import pytest

from ipu_ops.devices import pages


def resident_pages():
    return int(Path("/proc/self/statm").read_text().split()[1])


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc is asked.")
def test_pages_between_live_blocks_are_released(monkeypatch):
    monkeypatch.setattr(pages, "_BRIEF_SECONDS", 0)
    size = 60_000  # Too small for a mapping of its own.
    with pages.releasing_freed_pages():
        kept = [b"x" * size for _ in range(1000)][19::20]
        before = resident_pages()
    assert (before - resident_pages()) * mmap.PAGESIZE > 500 * size
    assert kept == [b"x" * size] * 50
