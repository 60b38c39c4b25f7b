"""Data sets, resuming and executors."""
