"""The collector, and the places where it runs."""

__all__: list[str] = []
