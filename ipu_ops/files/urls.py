"""Keeps the credentials in URLs out of messages and stored files.

A URL is only ever shown with `***` in place of its password, or of its query if it is an HTTP URL.
The process remembers what it hid, so a path that it gave out as text can be opened again.
"""

import re

_HIDDEN = "***"
# Each pattern has three groups, and the middle one is secret. Digits after a colon are a port.
_SECRETS = (
    re.compile(
        r"(https?://|\w+://[^/:@]*:(?!\d+/|:))((?<=/)[^/]+|(?<=:)(?:(?!::).)+?)(@[^/@]*)(?=/|$)"
    ),
    re.compile(r"(https?://[^?]*\?)(.+)()"),
)
_originals: dict[str, str] = {}


def hide_secrets(url: str) -> str:
    """Returns `url` without its credentials. Any other text is returned as it is.

    >>> hide_secrets("sftp://ada:lovelace@host/runs")
    'sftp://ada:***@host/runs'
    """
    for pattern in _SECRETS:
        url = pattern.sub(_hide, url)
    return url


def restore_secrets(url: str) -> str:
    """Undoes `hide_secrets`."""
    for pattern in reversed(_SECRETS):
        url = pattern.sub(lambda match: _originals.get(match[0], match[0]), url)
    return url


def scrub(message: str, url: str) -> str:
    """Returns `message` without the credentials that `url` has."""
    for match in (match for pattern in _SECRETS for match in pattern.finditer(url)):
        message = message.replace(match[2], _HIDDEN)
    return message


def _hide(match: re.Match[str]) -> str:
    shown = match[1] + _HIDDEN + match[3]
    if shown != match[0]:
        _originals[shown] = match[0]
    return shown
