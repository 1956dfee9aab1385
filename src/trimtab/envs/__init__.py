"""Tasks, and batches of environments."""

__all__: list[str] = []
