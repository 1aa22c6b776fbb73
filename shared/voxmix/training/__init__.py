"""Training a recipe, and the losses, handlers and checks that a run needs."""
