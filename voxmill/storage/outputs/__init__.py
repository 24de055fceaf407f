"""Writes, locks and records a job's output files and its status."""
