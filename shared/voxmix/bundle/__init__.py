"""What the bundles' configs call, and launching those configs from Python."""
