import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from ablations.models import build_attention, load_encoder, load_lessvit

VECTORS = Path(__file__).parents[1] / "vectors"


def read(path):
    with safe_open(path, "pt") as file:
        return load_file(path), file.metadata()


def relative_error(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()


@pytest.mark.parametrize("path", sorted(VECTORS.glob("attention/*")), ids=lambda path: path.stem)
def test_operator_matches_the_published_one(path):
    tensors, metadata = read(path)
    arm = build_attention(metadata["arm"], **json.loads(metadata["args"]))
    arm.load_state_dict(
        {
            re.sub(r"^weights\.(attn\.)?", "", name): t
            for name, t in tensors.items()
            if name.startswith("weights")
        }
    )
    rope = tuple(tensors[name] for name in ("sin_hw", "cos_hw", "sin_c", "cos_c") if name in tensors)
    x = tensors["x"].requires_grad_()
    y = arm(x, tensors.get("spatial_mask"), rope or None)
    y.backward(tensors["dy"])
    assert relative_error(y, tensors["y"]) < 1e-4
    assert relative_error(x.grad, tensors["dx"]) < 1e-4


def encoder_error(folder, name):
    tensors, metadata = read(VECTORS / "encoder" / f"{name}.safetensors")
    encoder = load_lessvit(folder)
    assert not encoder.training
    tokens = encoder(tensors["image"], tensors["wavelengths_nm"], float(metadata["resolution_m"]))
    return relative_error(tokens, tensors["tokens"])


@pytest.mark.parametrize("name", sorted(path.stem for path in VECTORS.glob("encoder/*.safetensors")))
def test_encoder_matches_the_published_one(name):
    assert encoder_error(VECTORS / "encoder" / name, name) < 1e-4


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(VECTORS / "encoder/less_rope", tmp_path / "checkpoint")


def test_older_checkpoints_load(checkpoint):
    config = json.loads((checkpoint / "config.json").read_text())
    del config["attn_type"], config["channel_dim"], config["spatial_dim"]
    (checkpoint / "config.json").write_text(json.dumps({**config, "channel_embed_dims_per_head": 4}))
    weights = load_file(checkpoint / "model.safetensors")
    older = {
        re.sub(r"(blocks\.\d+\.)attn\.", r"\1", name): tensor.clone() for name, tensor in weights.items()
    }
    save_file({**older, "decoder.norm.weight": torch.ones(3)}, checkpoint / "model.safetensors")
    assert encoder_error(checkpoint, "less_rope") < 1e-4


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-100], "model.safetensors is missing or damaged"),
        ("config.json", lambda data: data[:20], "config.json is missing or damaged"),
        ("config.json", lambda data: data.replace(b'"depth": 2', b'"depth": 3'), "do not fit.*blocks.2"),
        ("config.json", lambda data: data.replace(b"embed_dim", b"width"), "not a LESSViT config.*embed_dim"),
        ("config.json", lambda data: b'{"format": 3}', "format 3"),
    ],
)
def test_damaged_checkpoints_are_named(checkpoint, file, damage, message):
    (checkpoint / file).write_bytes(damage((checkpoint / file).read_bytes()))
    with pytest.raises(ValueError, match=message):
        load_encoder(checkpoint)
