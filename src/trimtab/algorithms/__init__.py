"""The algorithms, one file each."""

__all__: list[str] = []
