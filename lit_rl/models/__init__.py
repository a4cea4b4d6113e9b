"""Transformers models behind one interface."""
