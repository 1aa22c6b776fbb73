"""From a config and its data to the recipe of a run. Nothing here trains."""
