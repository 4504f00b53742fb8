"""Formats byte counts for reports."""


def format_bytes(count: float) -> str:
    """Formats a number of bytes with a binary prefix.

    >>> format_bytes(512), format_bytes(3 << 19)
    ('512 B', '1.5 MiB')
    """
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.{1 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
