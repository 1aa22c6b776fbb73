"""The thesis's network, whose token mixer is an argument."""
