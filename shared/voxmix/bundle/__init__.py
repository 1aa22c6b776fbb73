"""The bundles: their table, their configs, what their configs run, and sharing them."""
