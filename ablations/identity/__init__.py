"""What makes two runs the same. `run.py` tells all of it, and the other files serve it."""
