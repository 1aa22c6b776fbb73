"""The templates from which the shipped bundles are generated. Only scripts and tests import this."""
