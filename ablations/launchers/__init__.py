"""Where a study's jobs run: on this machine, or on SLURM. Choosing a launcher imports no torch."""
