"""The models on a real GPU, in bf16 and on its kernels, against themselves on the CPU in fp32."""

import copy
from contextlib import contextmanager

import pytest
import torch

from ablations.models.spectral.autoencoder import reconstruction_loss
from ablations.models.video.flow import flow_losses
from ablations.models.video.transformer import Camera
from tests.models.building import ARM_FILES, MEMORIES, autoencoder, clip, noise, video_model, wavelengths

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]

BF16_TOLERANCE = 0.05


def spectral_case(arm):
    """Sparse attention keeps every tile, since rounding may change which of two near-equal tiles wins."""
    options = {"tile": (4, 2, 2), "topk": 99} if arm == "sparse" else {}
    visible = torch.tensor([[0, 3, 7], [1, 2, 8]]), torch.tensor([[0, 5, 6, 9], [2, 3, 4, 15]])

    def loss(model, image, nm, *visible):
        return reconstruction_loss(model(image, nm, 30.0, *visible), image, image.isfinite(), *visible)

    return autoencoder(arm, options, dim=64), loss, (noise(2, 9, 8, 8), wavelengths(9), *visible)


def video_case(memory, topk=99):
    def loss(model, *inputs):
        return flow_losses(model, *inputs[:3], Camera(*inputs[3:]))

    torch.manual_seed(0)
    *frames, camera = clip(6, 10, 12)
    return video_model(memory, dim=144, topk=topk, tile=(1, 4, 4)), loss, (*frames, *camera)


def on_gpu(model, loss, inputs):
    return copy.deepcopy(model).cuda(), loss, [x.cuda() for x in inputs]


def gradient(model, loss, inputs):
    with torch.autocast("cuda", torch.bfloat16):
        losses = loss(model, *inputs)
    return torch.cat([part.flatten() for part in torch.autograd.grad(losses.sum(), list(model.parameters()))])


def distance(found, expected):
    return (found.cpu() - expected.cpu()).norm() / expected.cpu().norm()


@contextmanager
def without_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", [*ARM_FILES, *MEMORIES])
def test_gradients_match_the_cpus_and_the_host_never_waits(name):
    case = spectral_case(name) if name in ARM_FILES else video_case(name)
    moved = on_gpu(*case)
    gradient(*moved)  # builds kernels and tables
    with without_waiting():
        found = gradient(*moved)
    assert distance(found, gradient(*case)) < BF16_TOLERANCE


def test_random_tiles_follow_the_seed_and_checkpointing_draws_them_again():
    case = on_gpu(*video_case("random", topk=2))

    def seeded(seed, checkpointing):
        torch.manual_seed(seed)
        case[0].activation_checkpointing = checkpointing
        return gradient(*case)

    first = seeded(0, checkpointing=False)
    assert (
        distance(seeded(0, checkpointing=True), first) < distance(seeded(1, checkpointing=False), first) / 5
    )


@torch.no_grad()
def test_a_chunk_keeps_its_random_tiles_and_they_differ_between_layers():
    model, _, (clean, noisy, _, *camera) = on_gpu(*video_case("random", topk=2))
    camera, last, past = Camera(*camera), slice(4, 6), model.new_past(*clean.shape[3:])
    for chunk in slice(0, 2), slice(2, 4):
        model.commit(clean[:, chunk], camera.during(chunk), past)
    assert torch.equal(*(model.denoise(noisy[:, last], 1.0, camera.during(last), past) for _ in range(2)))
    assert not torch.equal(*(layer.long.chosen for layer in past.layers))
