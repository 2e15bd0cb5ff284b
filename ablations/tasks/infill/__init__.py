"""Reconstruct the masked cells of a real cube, on ground that training never saw. It needs no labels."""
