"""Judging a mask without a reference: confidence, agreement and plausibility."""
