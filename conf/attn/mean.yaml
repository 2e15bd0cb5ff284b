# A control: each token gets the means of its row and its column.
_target_: ablations.models.attention.mean.MeanMixing
proj_drop: 0.0
