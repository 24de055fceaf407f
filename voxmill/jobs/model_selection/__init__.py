"""Folds, cross-validation and sweeps, for any pipeline."""
