"""The published call."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from ablations.kernels import LTMAttentionProcessor, build_ltm_metadata
from tests.kernels.layouts import draw_inputs, draw_settings
from tests.kernels.test_ltm import VECTORS


@pytest.mark.parametrize("name", ["open", "causal", "teacher_forcing", "few_allowed"])
def test_vectors(name):
    path = VECTORS / f"{name}.safetensors"
    vector, settings = load_file(path), json.loads(safe_open(path, "pt").metadata()["args"])
    inputs, forcing = [vector[key].requires_grad_() for key in "qkv"], settings.get("teacher_forcing", False)
    metadata = build_ltm_metadata(settings["grid"], settings["topk"], settings["tile"], "cpu", is_tf=forcing)
    chunk, processor = settings.get("chunk"), LTMAttentionProcessor(ltm_tile_size=settings["tile"])
    output = processor(*inputs, metadata, forcing, chunk or 1, apply_block_causal_mask=bool(chunk))
    results = output, *torch.autograd.grad(output, inputs, vector["dy"])
    for key, result in zip(("y", "dq", "dk", "dv"), results, strict=True):
        assert (result - vector[key]).norm() / vector[key].norm() < 1e-4, key


@pytest.mark.parametrize("seed", range(8))
def test_streaming_through_a_dict_equals_one_causal_call(seed):
    grid, tile, topk, chunk = draw_settings(seed).values()
    inputs, processor, cache, outputs = draw_inputs(seed, grid), LTMAttentionProcessor(tile), {}, []
    for part in inputs.split(chunk * grid[1] * grid[2], dim=3):
        metadata = build_ltm_metadata((part.shape[3] // (grid[1] * grid[2]), *grid[1:]), topk, tile, "cpu")
        processor(*(part + 1), metadata, False, chunk, kv_cache=cache, write_cache=False)
        assert bool(cache) == bool(outputs)
        outputs.append(processor(*part, metadata, False, chunk, kv_cache=cache))
    causal = processor(*inputs, build_ltm_metadata(grid, topk, tile, "cpu"), False, chunk)
    torch.testing.assert_close(torch.cat(outputs, dim=2), causal)


@pytest.mark.parametrize(
    ("metadata", "forcing", "message"),
    [
        (((1, 2, 2), 1, (1, 2, 2), "cpu"), False, "one ltm_tile_size"),
        (((1, 2, 2), 1, (1, 1, 1), "cpu"), True, "disagree"),
        (((1, 2, 1), 1, (1, 1, 1), "cpu", True), True, "takes no kv_cache"),
        (((2, 2, 2), 1, (1, 1, 1), "cpu"), False, "has 4 tokens"),
        (((1, 2, 2), 2, (1, 1, 1), "cpu"), False, "Start from an empty dict"),
    ],
)
def test_arguments_that_disagree_are_refused(metadata, forcing, message):
    inputs, processor, cache = draw_inputs(0, (1, 2, 2)), LTMAttentionProcessor((1, 1, 1)), {}
    processor(*inputs, build_ltm_metadata((1, 2, 2), 1, (1, 1, 1), "cpu"), False, 1, cache)
    with pytest.raises(ValueError, match=message):
        processor(*inputs, build_ltm_metadata(*metadata), forcing, 1, cache)
