"""Reading users' data files into examples."""
