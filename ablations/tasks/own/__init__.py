"""A user's own model, data and loss, as three plain functions (docs/own-model.md)."""
