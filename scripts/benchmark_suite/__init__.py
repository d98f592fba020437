"""The parts of scripts/suite.py: rows, the jobs that they need, and the table of their results."""
