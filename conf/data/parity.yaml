# For task=synthetic. Pooling along both axes, then a product: the exclusive or of two noisy bits.
_target_: ablations.tasks.synthetic.skills.Parity
bands: 8
patches: 8
