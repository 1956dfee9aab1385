"""The trainer, with its callbacks, checkpoints, evaluation and run folder."""

__all__: list[str] = []
