"""What stays on disk: bundles, run folders, their fingerprints, and the formats of earlier releases."""
