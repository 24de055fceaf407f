"""CT data sets, scans, labels and their geometry."""
