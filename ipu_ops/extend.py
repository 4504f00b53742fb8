"""What a front end builds on."""

__all__: list[str] = []
