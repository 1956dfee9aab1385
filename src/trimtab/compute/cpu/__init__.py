"""From a function of tensors to a small C++ library: trace, statements, source, cache, program."""

__all__: list[str] = []
