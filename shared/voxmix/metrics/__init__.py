"""Measures of agreement between two label maps, and their summaries."""
