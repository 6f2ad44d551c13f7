"""The code that the methods share for reading, checking and writing a drafter's files."""
