"""The base of PopART's enumerations."""

import enum
from typing import Any


class _Spellings(enum.EnumType):
    def __getattr__(cls, name: str) -> Any:
        # Python's own machinery asks for private names before there are any members.
        members: Any = {} if name.startswith("_") else cls.__members__
        for key, member in members.items():
            if key.upper() == name.replace("_", "") or key == name:
                return member
        raise AttributeError(f"{cls.__name__} has no member {name!r}. It has {list(members)}.")


class Enum(enum.Enum, metaclass=_Spellings):
    """An enum whose members can also be spelled in upper case, or read from another member.

    >>> class Kind(Enum):
    ...     All = 0
    ...     EveryN = 1
    >>> Kind.EVERYN is Kind.All.EveryN
    True
    """

    def __int__(self) -> int:
        return self.value
