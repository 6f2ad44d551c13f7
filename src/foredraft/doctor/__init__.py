"""Finding and repairing the faults that lower a drafter's acceptance without any error."""
