"""Batch analysis for medical and dental research labs, on Dask."""

__version__ = "0.1.0"
