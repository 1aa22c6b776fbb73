"""Turning a model that nnU-Net v2 trained into a trained bundle."""
