"""The collector, a worker around it, and evaluation episodes."""

__all__: list[str] = []
