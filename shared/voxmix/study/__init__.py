"""Studies: arms × data scales × seeds, from one file to a report."""
