"""Kernels on CT volumes. Axes are (z, y, x) and sizes are in mm."""
