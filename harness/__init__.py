"""Takes a case to its verdict, and verdicts to a report."""
