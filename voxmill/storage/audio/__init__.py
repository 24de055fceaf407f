"""Recordings, label tracks and the tables that list them."""
