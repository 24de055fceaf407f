"""Estimators on tables of features, whose fitted state is plain arrays."""
