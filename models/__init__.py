"""Plain PyTorch modules: the attention arms, the spectral transformer and the video model."""

from ablations.import_paths import give_way

if __name__ == "models":  # the checkout is on sys.path, and hides another package
    give_way(__name__)
else:
    from ablations.models.attention import build_attention
    from ablations.models.spectral.checkpoints import load_encoder, load_lessvit

__all__ = ["build_attention", "load_encoder", "load_lessvit"]
