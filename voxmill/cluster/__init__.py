"""Starting or joining Dask, submitting tasks and showing progress. Knows no kind of data."""
