"""What a run can be told: the table of settings, the tables of bundles, and the config that a run is built from."""
