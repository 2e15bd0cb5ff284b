# Your own sequence module (docs/adding-an-arm.md).
_target_: ablations.models.attention.mixer.Mixer
module: ??? # its import path, such as mine.Gated
over: grid # or bands, patches, axial
options: {} # for its constructor: +attn.options.kernel=3
proj_drop: 0.0
