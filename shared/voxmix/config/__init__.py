"""Reading a bundle's config: its settings, its tree of ids, and the workflow that builds its parts."""
