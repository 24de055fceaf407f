"""Each job builds its part of the task graph."""
