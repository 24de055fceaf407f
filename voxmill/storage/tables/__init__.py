"""Readers of delimited text, workbooks and Parquet."""
