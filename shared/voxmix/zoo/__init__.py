"""The shipped bundles: the tables of variants and networks, and the templates that turn them into files."""
