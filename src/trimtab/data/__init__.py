"""What flows from acting to learning."""

__all__: list[str] = []
