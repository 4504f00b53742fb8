"""PopART's loggers and version."""

import logging

from ipu_estimator.popart.errors import popart_exception

VERSION = "2.3.0"
"""The release of PopART whose behaviour this package follows, where releases differ."""

_LEVELS = {
    "TRACE": logging.DEBUG - 5,
    "DEBUG": logging.DEBUG,
    "INFO": logging.INFO,
    "WARN": logging.WARNING,
    "WARNING": logging.WARNING,
    "ERR": logging.ERROR,
    "ERROR": logging.ERROR,
    "CRITICAL": logging.CRITICAL,
    "OFF": logging.CRITICAL + 1,
}


class Logger:
    """A wrapper of a Python logger that accepts PopART's names for log levels."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self.debug, self.info, self.warn = logger.debug, logger.info, logger.warning
        self.error, self.critical = logger.error, logger.critical

    def setLevel(self, level: str | int) -> None:
        """Sets the level, from a Python level or a name such as "TRACE", "info" or "OFF"."""
        number = level if isinstance(level, int) else _LEVELS.get(str(level).upper())
        if number is None:
            raise popart_exception(f"Unknown log level {level!r}. Use one of {list(_LEVELS)}.")
        self._logger.setLevel(number)


def getLogger(name: str = "all") -> Logger:
    """Returns the logger `ipu_estimator.popart`, or its child `name` if that is not "all"."""
    root = logging.getLogger("ipu_estimator.popart")
    return Logger(root if name == "all" else root.getChild(name))


def versionString() -> str:
    """Returns the version of PopART whose behaviour this package follows."""
    return f"{VERSION} (ipu-estimator)"
