"""What top-k and tile cost a model that is already trained: `arms probe`."""
