"""Paired tests and verdicts, between the arms of a study or between sets of contours."""
