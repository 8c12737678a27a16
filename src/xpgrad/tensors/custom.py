"""Derivatives that the user shapes."""

__all__: list[str] = []
