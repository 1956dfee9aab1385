"""How a step runs: compilation, the optimiser, gradient checks and schedules."""

__all__: list[str] = []
