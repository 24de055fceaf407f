"""A study: any mix of jobs and sweeps from one file, side by side on one cluster."""
