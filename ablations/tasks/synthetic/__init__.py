"""Small made-up problems on a grid of bands x patches, each of which asks an operator for one skill."""
