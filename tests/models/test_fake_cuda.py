"""Forward passes on CUDA tensors that hold no data. They find a tensor on the wrong device without a GPU."""

from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from ablations.kernels.tiling import cached_tiling
from ablations.models.spectral.autoencoder import MaskedAutoencoder, reconstruction_loss
from ablations.models.spectral.encoder import SpectralEncoder
from ablations.models.spectral.heads import Classifier, Segmenter
from ablations.models.video import memories
from ablations.models.video.flow import flow_losses
from tests.models.building import ARM_FILES, MEMORIES, TINY, arm_factory, clip, video_model

GPU = torch.device("cuda", 0)

pytestmark = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")


@pytest.fixture(autouse=True)
def fake_tensors():
    cached_tiling.cache_clear()  # fake tables and real ones do not mix
    with FakeTensorMode():
        yield
    cached_tiling.cache_clear()


@pytest.mark.parametrize("arm", ARM_FILES)
def test_an_arm_stays_on_the_gpu(arm):
    with GPU:
        encoder = SpectralEncoder(replace(TINY, depth=1), arm_factory(arm))
        autoencoder = MaskedAutoencoder(encoder, dim=32, depth=1, num_heads=2)
        # The heads are the same for every arm, so one tests them.
        heads = [Segmenter(encoder, 3), Classifier(encoder, 3)] if arm == "mean" else [encoder]
        image, nm = torch.randn(2, 5, 6, 6), torch.linspace(450, 2300, 5)
        visible = torch.arange(2).repeat(2, 1), torch.arange(3).repeat(2, 1)
    losses = reconstruction_loss(autoencoder(image, nm, 30.0, *visible), image, image.isfinite(), *visible)
    assert {result.device for result in (losses, *(head(image, nm) for head in heads))} == {GPU}


@pytest.mark.parametrize("memory", MEMORIES)
def test_a_memory_stays_on_the_gpu(monkeypatch, memory):
    # A CUDA generator needs a real GPU.
    monkeypatch.setattr(memories, "draw_seed", lambda device: 0)
    monkeypatch.setattr(memories, "chunk_generator", lambda *arguments: torch.Generator())
    with GPU:
        model, (clean, noise, levels, camera) = video_model(memory, topk=3, tile=(1, 2, 2)), clip(4, 6, 6)
    assert flow_losses(model, clean, noise, levels, camera).device == GPU
    with torch.no_grad():
        past, first = model.new_past(6, 6), camera.during(slice(2))
        model.commit(clean[:, :2], first, past)
        assert model.denoise(noise[:, :2], 1.0, first, past).device == GPU


def test_a_table_left_on_the_host_is_found():
    with GPU:
        grid = torch.randn(2, 3)
    with pytest.raises(RuntimeError, match="device"):
        grid + torch.arange(3)
