"""Record a solver once; exact J v and J^T u from the record; the checks."""
