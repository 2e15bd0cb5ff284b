"""The built-in tasks, one to a package. `task=own` is made of a user's plain functions."""
