# For task=synthetic. A look-up by content: the value whose key, in the same patch, is the cell's query.
_target_: ablations.tasks.synthetic.skills.Recall
bands: 8
patches: 8
symbols: 8
