"""Paths at URLs, compared with local ones and on a store that fails."""

import contextlib
import random
import traceback
from pathlib import Path

import fsspec
import pytest
from fsspec.registry import known_implementations
from stores import PASSWORD, each_failure, failing_after, new_url, stored_under

from ipu_ops.files import (
    absolute_path,
    as_path,
    copy_file,
    files_under,
    hide_secrets,
    local_copy,
    local_path,
    names_in,
    read_range,
    remove_tree,
    replace_file,
)


@pytest.mark.parametrize("protocol", ["weak", "memory", "dir"])
def test_a_url_behaves_as_a_local_folder(tmp_path, protocol):
    urls = {
        "weak": new_url(),
        "memory": f"memory://{tmp_path.name}/a [b]",
        "dir": f"dir://run::file://{tmp_path}/store",
    }
    roots, rng = (tmp_path / "local", as_path(urls[protocol])), random.Random(0)
    folders, names = ["a", "a/b", "[ab]", "*"], ["x", "x?", "é %20#"]
    for _ in range(40):
        folder, name, action = rng.choice(folders), rng.choice(names), rng.random()
        contents = rng.randbytes(rng.randrange(9))
        seen = []
        for root in roots:
            path = root / folder / name
            if action < 0.6:
                replace_file(path, contents)
                assert path.read_bytes() == contents
                assert (read_range(path, 0, 5), path.stat().st_size) == (
                    contents[:5],
                    len(contents),
                )
            elif action < 0.8:
                path.unlink(missing_ok=True)
            else:
                remove_tree(root / folder)
            seen.append((files_under(root), path.exists(), name in names_in(path.parent)))
        assert seen[0] == seen[1]
    with local_copy(roots[1]) as copy:
        assert files_under(copy) == files_under(roots[0]) != {}
    remove_tree(roots[1])
    assert not roots[1].exists()


def test_a_file_is_copied_in_every_direction(tmp_path):
    route = [tmp_path / "a", as_path(new_url()) / "b", as_path(new_url()) / "c", tmp_path / "d/e"]
    route[0].write_bytes(b"contents")
    for source, target in zip(route, route[1:], strict=False):  # noqa: RUF007
        copy_file(source, target)
    assert route[-1].read_bytes() == b"contents"


@pytest.mark.parametrize("old", [None, b"the old contents"])
def test_two_failed_replacements_in_a_row_leave_whole_contents(old):
    def contents_at(url):
        return path.read_bytes() if (path := as_path(url) / "file").exists() else None

    def replace(url, contents):
        if contents:
            replace_file(as_path(url) / "file", contents)

    outcomes, before = set(), {}
    for first_failure in range(4):

        def prepare(url, first_failure=first_failure):
            replace(url, old)
            with failing_after(first_failure), contextlib.suppress(OSError):
                replace(url, b"the second")
            before[url] = contents_at(url)

        for url, _ in each_failure(prepare, lambda url: replace(url, b"the third")):
            assert contents_at(url) in (before[url], b"the third")
            assert names_in(as_path(url)) in ([], ["file"])
            outcomes.add(contents_at(url))
            replace(url, b"the last")
            assert stored_under(url) == {"file": b"the last"}
    assert outcomes == {old, b"the second", b"the third"}


@pytest.mark.parametrize(
    "use", [lambda path: path.exists(), lambda path: path.is_dir(), names_in, remove_tree]
)
def test_an_outage_is_an_error_without_the_password_and_never_a_missing_file(use):
    path = as_path(new_url())
    with failing_after(-1), pytest.raises(OSError, match=r"Outage: .* is down") as raised:
        use(path)
    assert raised.value.filename == str(path)
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))


def test_another_connections_write_is_seen_at_once():
    folder = as_path(url := new_url())
    replace_file(folder / "a", "")
    assert names_in(folder) == ["a"]
    store, key = fsspec.url_to_fs(url, skip_instance_cache=True)
    store.pipe_file(f"{key}/b", b"")
    assert names_in(folder) == ["a", "b"]


def test_a_connection_that_has_failed_or_been_idle_is_replaced(monkeypatch):
    def close_connection():
        with path.store() as (store, _):
            store.is_closed = True

    replace_file(path := as_path(new_url()) / "a", "text")
    close_connection()
    with pytest.raises(OSError, match="closed this connection"):
        path.exists()
    assert path.exists()
    close_connection()
    monkeypatch.setattr("ipu_ops.files.drivers._IDLE_SECONDS", 0)
    assert path.exists()


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("ftp://ada:p@ss:word@host:21/a", "ftp://ada:***@host:21/a"),
        ("ftp://ada:pass/word@host/a", "ftp://ada:***@host/a"),
        ("ftp://host:21/mail@home/a", None),
        ("ftp://ada@host/a:b@c", None),
        ("https://token@host/a.csv?signature=x", "https://***@host/a.csv?***"),
        ("zip://a/b::ftp://ada:secret@host/c.zip", "zip://a/b::ftp://ada:***@host/c.zip"),
        ("memory://why?/a", None),
    ],
)
def test_text_hides_credentials_and_still_names_the_path(url, shown):
    path = as_path(url)  # This connects to nothing.
    assert str(path) == hide_secrets(url) == absolute_path("x", url) == (shown or url)
    assert as_path(str(path / "child")) == path / "child" != path
    assert (path / "child").parent == path


def test_bad_urls_are_refused_at_once(monkeypatch, tmp_path):
    with pytest.raises(ValueError, match=r"`x` is nfz://a:\*\*\*@b, .* no protocol 'nfz'"):
        as_path("nfz://a:secret@b", "x")
    with pytest.raises(ValueError, match="Pass the URL as a string"):
        as_path(Path("memory://a/b"))
    with pytest.raises(ValueError, match=r"`x` is the URL weak://ada:\*\*\*@store"):
        local_path("x", new_url())
    driver = {"class": "no_such_driver.Store", "err": "Install no-such-driver"}
    monkeypatch.setitem(known_implementations, "nfz", driver)
    with pytest.raises(ImportError, match=r"`x` is nfz://a, .* Install no-such-driver"):
        as_path("nfz://a", "x")
    assert as_path(f"file://{tmp_path}/a") == tmp_path / "a"
