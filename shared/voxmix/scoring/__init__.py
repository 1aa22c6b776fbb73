"""From two sets of contours on disk to their scores: pairing the cases, and writing the tables."""
