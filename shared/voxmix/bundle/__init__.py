"""Bundles on disk: finding, opening, running, writing and packing them, and telling two runs apart."""
