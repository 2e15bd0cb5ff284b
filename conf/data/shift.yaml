# For task=synthetic. A look-up by position: the symbol one band earlier in the same patch.
_target_: ablations.tasks.synthetic.skills.Shift
bands: 8
patches: 8
symbols: 8
