# A control: no token sees another.
_target_: ablations.models.attention.none.NoMixing
proj_drop: 0.0
