import pytest
import torch
from torch.testing import assert_close

from ablations.models import load_encoder
from ablations.models.spectral.autoencoder import reconstruction_loss
from ablations.models.spectral.checkpoints import save_encoder
from ablations.models.spectral.heads import Classifier, Segmenter, SubBatchNorm, UpsamplingHead
from ablations.models.spectral.positions import Positions, absolute_code, perception_field, rotary_tables
from ablations.models.spectral.transformer import GLOBAL_SUMMARY, PATCH_SUMMARIES, REAL_TOKENS
from tests.models.building import ARM_FILES, autoencoder, encoder, noise, wavelengths
from tests.models.test_arms import counted_flops

BANDS, PATCHES = torch.tensor([[0, 3], [1, 2]]), torch.tensor([[1, 4], [0, 5]])  # the visible ones


def test_positions_of_a_non_square_image():
    positions = Positions.unmasked(torch.tensor([400.0, 1450.0]), (2, 3), resolution_m=10.0)
    sin_hw, _, sin_c, cos_c = rotary_tables(positions, (4, 2), 100.0, (400.0, 2500.0))
    row, column = 2 * 1.5 / 2 - 1, 2 * 0.5 / 3 - 1  # patch 3
    assert_close(sin_hw[0, 3], (2 * torch.pi * torch.tensor([row, column, row, column])).sin())
    assert_close((sin_c[0, 1], cos_c[0, 1]), (torch.zeros(2), torch.ones(2)))
    metres = torch.tensor([20.0, 10.0])  # patch 5: column 2, row 1
    assert_close(
        absolute_code(positions, 4)[0, 0, 6], torch.stack([metres.sin(), metres.cos()], 1).flatten() / 2
    )
    assert perception_field(positions, 2, 20.0)[0, 1].tolist() == [
        True,
        True,
        True,
        False,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("name", ARM_FILES)
def test_heads_fit_a_non_square_image(name):
    image = noise(2, 3, 4, 6)
    assert encoder(name)(image, wavelengths(3)).shape == (2, 4, 7, 32)
    assert Classifier(encoder(name), 5)(image, wavelengths(3)).shape == (2, 5)
    for readout in ("mean", "cls"):
        assert Segmenter(encoder(name), 5, readout)(image, wavelengths(3)).shape == (2, 5, 4, 6)


@pytest.mark.parametrize("name", ARM_FILES)
def test_skipping_unread_tokens_changes_no_read_one(name):
    model, inputs = encoder(name), (noise(2, 3, 4, 6), wavelengths(3))
    whole = model(*inputs)
    assert_close(model(*inputs, read=REAL_TOKENS), whole[:, 1:, 1:])
    assert_close(model(*inputs, read=PATCH_SUMMARIES), whole[:, :1, 1:])
    assert_close(model(*inputs, read=GLOBAL_SUMMARY), whole[:, :1, :1])


def test_a_patch_is_predicted_where_it_lies():
    model = Segmenter(encoder("less"), 3)
    with torch.no_grad():
        for block in model.encoder.blocks:
            block.ls1.gamma.zero_()  # without attention, no patch hears of another
    image, changed = noise(1, 3, 4, 6), noise(1, 3, 4, 6)
    changed[:, :, 2, 1] += 1
    moved = (model(image, wavelengths(3)) != model(changed, wavelengths(3))).any(1)[0]
    assert moved.nonzero().tolist() == [[2, 0], [2, 1], [3, 0], [3, 1]]


def test_the_convolutional_head_is_the_published_one():
    head, image = UpsamplingHead(32, 5, patch_size=16, sub_batch_size=1), noise(1, 2, 16, 32)
    assert [layer.out_channels for layer in head if isinstance(layer, torch.nn.Conv2d)] == [128, 64, 32, 5]
    model = Segmenter(encoder("less", patch_size=16), 5, "cls", head)
    assert model(image, wavelengths(2)).shape == (1, 5, 16, 32)
    assert model.flops(2, (1, 2)) == counted_flops(lambda: model(image, wavelengths(2)))


def test_each_sub_batch_is_normalised_alone():
    ours, x = SubBatchNorm(3, sub_batch_size=2), noise(4, 3, 2, 2)
    plain = [torch.nn.BatchNorm2d(3) for _ in range(2)]
    assert_close(ours(x), torch.cat([plain[0](x[:2]), plain[1](x[2:])]))
    assert not ours.running_mean.any()
    ours.remember(ours.seen)
    for name in ("running_mean", "running_var"):
        assert_close(getattr(ours, name), sum(getattr(norm, name) for norm in plain) / 2)


def test_encoder_refuses_what_does_not_fit():
    with pytest.raises(ValueError, match="5 x 4"):
        encoder("less")(noise(1, 3, 5, 4), wavelengths(3))
    with pytest.raises(ValueError, match="3 bands"):
        encoder("less")(noise(1, 3, 4, 4), wavelengths(2))


@pytest.mark.parametrize("name", ARM_FILES)
def test_masked_pixels_cannot_reach_the_prediction(name):
    image = noise(2, 4, 4, 6).requires_grad_()
    autoencoder(name)(image, wavelengths(4), 30.0, BANDS, PATCHES).square().sum().backward()
    read = image.grad.unflatten(2, (2, 2)).unflatten(4, (3, 2)).any(5).any(3).flatten(2)  # [B,C,N]
    for sample in range(2):
        assert (
            read[sample].nonzero().tolist() == torch.cartesian_prod(BANDS[sample], PATCHES[sample]).tolist()
        )


def test_visible_tokens_keep_their_true_positions():
    positions = Positions.unmasked(wavelengths(4), (2, 3), 30.0)
    whole = rotary_tables(positions, (4, 4), 100.0, (400.0, 2500.0))
    visible = rotary_tables(positions.select(BANDS, PATCHES), (4, 4), 100.0, (400.0, 2500.0))
    assert_close((visible[0], visible[2]), (whole[0][0, PATCHES], whole[2][0, BANDS]))


def test_loss_counts_masked_patches_and_masked_bands_and_leaves_out_no_data():
    image, predicted = noise(2, 4, 4, 6), noise(2, 4, 6, 4, seed=1)
    valid = noise(2, 4, 4, 6, seed=2) > -1
    losses = reconstruction_loss(predicted, image.masked_fill(~valid, torch.nan), valid, BANDS, PATCHES)
    for sample in range(2):
        by_patch, by_band = [], []
        for band, row, column in valid[sample].nonzero().tolist():
            patch, pixel = row // 2 * 3 + column // 2, row % 2 * 2 + column % 2
            error = (predicted[sample, band, patch, pixel] - image[sample, band, row, column]) ** 2
            by_patch += [error] * (patch not in PATCHES[sample])
            by_band += [error] * (band not in BANDS[sample])
        assert_close(losses[sample], torch.stack(by_patch).mean() + torch.stack(by_band).mean())


@pytest.mark.parametrize("name", ["less", "full", "additive"])
def test_model_flops_match_the_counter(name):
    image, segmenter, pretrainer = noise(1, 4, 4, 6), Segmenter(encoder(name), 5), autoencoder(name)
    assert segmenter.flops(4, (2, 3)) == counted_flops(lambda: segmenter(image, wavelengths(4)))
    counted = counted_flops(lambda: pretrainer(image, wavelengths(4), 30.0, BANDS[:1], PATCHES[:1]))
    assert pretrainer.flops(4, (2, 3), 2, 2) == counted


@pytest.mark.parametrize("name", ARM_FILES)
def test_a_saved_encoder_comes_back_whole(name, tmp_path):
    saved, image = encoder(name, wavelength_code=0.5, rope_base=30.0).eval(), noise(1, 3, 4, 4)
    save_encoder(saved, tmp_path / "encoder", inputs={})
    assert torch.equal(
        load_encoder(tmp_path / "encoder")(image, wavelengths(3)), saved(image, wavelengths(3))
    )
