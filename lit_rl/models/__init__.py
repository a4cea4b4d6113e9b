"""Transformers models behind one interface."""

__all__: list[str] = []
