"""From a study's scores to its comparisons and verdicts."""
