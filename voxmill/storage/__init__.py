"""Readers, writers, model files and the store of intermediate results."""
