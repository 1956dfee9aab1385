"""Everything between a raw observation and the environment's action."""

__all__: list[str] = []
