"""Transformers models behind one interface. Only this package tells the two kinds of model apart."""

__all__: list[str] = []
