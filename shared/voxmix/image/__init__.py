"""Scans, label maps and doses in memory and on disk, with their geometry."""
