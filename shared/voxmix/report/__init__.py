"""Figures and offline HTML pages. Scores are computed elsewhere; this only draws them."""
