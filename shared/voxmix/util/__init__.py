"""Files, messages, names and ranks. Nothing here knows of images or networks."""
