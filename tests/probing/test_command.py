"""`arms probe`, and the images that it reads."""

import json
import socket
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from ablations.data.files.gdal import open_dataset
from ablations.errors import InputError
from ablations.probing import measuring
from ablations.probing.images import find_images, read_image
from tests.commands import ROOT, arms, refusal

MINE = """
import torch

def build():
    return torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)

def inputs():
    for _ in range(2):
        yield torch.randn(1, 2 + 32, 8)

def too_large():
    return torch.empty(2**60, dtype=torch.uint8)

def nearest(queries, keys):
    return -(queries.places[:, None] - keys.places).abs()

def largest(sparse, dense):
    return (sparse - dense).abs().amax((1, 2))
"""
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
GREY = np.arange(256, dtype=np.uint16).reshape(1, 16, 16)


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(measuring, "MAX_ROUNDS", 1)
    (folder := tmp_path / "photos").mkdir()
    for number, name in enumerate(["a.png", "b.JPG", "c é.webp"]):
        Image.fromarray(np.roll(PIXELS, number, 1)).save(folder / name)
    return folder


def record_in(folder):
    return json.loads((folder / "probe.json").read_text())


NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]


@pytest.mark.parametrize(
    ("device", "backend", "rounding"),
    [("cpu", "torch", 1e-5), pytest.param("cuda", "triton", 2e-2, marks=NEEDS_GPU)],
)
def test_a_timm_model_at_another_size_on_a_folder(tmp_path, device, backend, rounding):
    torch.manual_seed(0)
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 32, "num_heads": 1, "depth": 2}
    model = timm.create_model("vit_tiny_patch16_224", **sizes)
    timm.models._hub.save_for_hf(model, tmp_path / "saved", model_args=sizes, safe_serialization=True)
    options = f"--images photos --size 32 --tiles 4x4 --keep 0.25,1 --device {device} --out found"
    arms("probe", "timm:local-dir:saved", *options.split())
    record = record_in(tmp_path / "found")
    assert (record["grid"], record["prefix"], len(record["rows"][0]["errors"])) == ([1, 8, 8], 1, 3)
    for quarter, whole in record["rows"][:2], record["rows"][2:]:
        assert whole["error"] < min(rounding, quarter["error"] / 2) and whole["backend"] == backend


def test_a_users_model_inputs_selector_and_measure_come_from_the_current_folder(tmp_path, capsys):
    (tmp_path / "probed.py").write_text(MINE)
    own = "--inputs probed.inputs --select probed.nearest --measure probed.largest"
    arms("probe", "probed.build", *f"{own} --grid 2,4,4 --prefix 2 --tiles 2x2 2,2,2 --max-error 99".split())
    (folder,) = tmp_path.glob("runs/probes/probed.build-*")
    assert record_in(folder)["measure"] == "largest" and len(record_in(folder)["rows"]) == 8
    assert 'tile=(1, 2, 2), topk=1, prefix=2, select="probed.nearest"):' in capsys.readouterr().out
    assert "make 32 tokens" in refusal(arms, "probe", "probed.build", *own.split(), "--grid", "2,4,4")
    assert "needs a timm model" in refusal(arms, "probe", "probed.build", "--images", "photos")
    assert "no attribute 'biuld'" in refusal(arms, "probe", "probed.biuld", "--images", "photos")
    assert "smaller batches" in refusal(arms, "probe", "probed.too_large", "--images", "photos")
    sys.modules.pop("probed", None)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("timm:vit_tinny", "timm has no model vit_tinny"),
        ("timm:resnet18", "no plain ViT"),
        ("timm:swin_tiny_patch4_window7_224", "windowed attention"),
        ("timm:vit_tiny_patch16_224 --size 450", "Use 448"),
        ("timm:vit_tiny_patch16_224.absent", "Cannot load"),
        ("timm:vit_tiny_patch16_224 --keep 25", "not a fraction"),
        ("vit_tiny_patch16_224", "timm:vit_tiny_patch16_224"),
        ("absent.build", "Cannot import absent.build"),
    ],
)
def test_mistakes_are_refused_without_a_download(arguments, words, monkeypatch):
    monkeypatch.setattr(socket, "socket", None)
    assert words in refusal(arms, "probe", *arguments.split(), "--images", "photos")


def test_a_download_that_fails_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    assert "Hugging Face Hub" in refusal(arms, "probe", "timm:test_vit", "--images", "photos")


def test_bad_folders_and_images_are_named(tmp_path, photos):
    def message(folder):
        return refusal(arms, "probe", "timm:vit_tiny_patch16_224", "--images", folder)

    (tmp_path / "phone").mkdir()
    (tmp_path / "phone/IMG_1.HEIC").touch()
    assert "absent is not a folder" in message("absent")
    assert "holds no images, only IMG_1.HEIC" in message("phone")
    (photos / "cut.png").write_bytes((photos / "a.png").read_bytes()[:100])
    assert "Cannot read the image photos/cut.png" in message("photos")
    Image.fromarray(PIXELS[..., 0].astype(np.float32)).save(photos / "0.tif")
    assert "0.tif holds numbers without a stated white" in message("photos")


def test_hidden_files_are_passed_over_and_a_large_folder_is_sampled(photos, capsys):
    for name in ".DS_Store", "._a.png", ".ipynb_checkpoints/a.png", "notes.txt", "cats.png/d.png":
        (photos / name).parent.mkdir(exist_ok=True)
        (photos / name).touch()
    assert [path.name for path in find_images(photos, 9)] == ["a.png", "b.JPG", "c é.webp", "d.png"]
    assert [path.name for path in find_images(photos, 2)] == ["a.png", "c é.webp"]
    assert "notes.txt.\nTaking 2 of the 4 images" in capsys.readouterr().out


def test_images_are_read_as_a_viewer_shows_them(tmp_path):
    def read(pixels, name="image.png", **options):
        Image.fromarray(pixels).save(tmp_path / name, **options)
        return np.asarray(read_image(tmp_path / name))

    grey, turned = PIXELS[..., 0], Image.Exif()
    turned[0x0112] = 6
    assert np.array_equal(read(np.rot90(PIXELS), exif=turned), PIXELS)
    assert np.array_equal(read(grey), np.dstack([grey] * 3))
    for name in "deep.png", "deep.tif":
        assert np.array_equal(read(grey.astype(np.uint16) * 257, name), read(grey))
    opaque = grey > 127
    cut_out = read(np.dstack([PIXELS, opaque.astype(np.uint8) * 255]))
    assert np.array_equal(cut_out, np.where(opaque[..., None], PIXELS, 255))


@pytest.mark.parametrize(
    ("name", "stored", "options"),
    [
        ("12.tif", GREY * 16 + 15, {"driver": "GTiff", "nbits": 12}),
        ("inverted.tif", 65535 - GREY * 257, {"driver": "GTiff", "photometric": "miniswhite"}),
        ("12.pgm", GREY * 16 + GREY // 16, {"driver": "PNM", "maxval": 4095}),
        ("colour.png", GREY.repeat(3, 0) * 257, {"driver": "PNG"}),
    ],
)
def test_white_is_what_a_deep_file_states(tmp_path, name, stored, options):
    image = read_image(write_deep(tmp_path / name, stored, **options))
    assert np.array_equal(image, np.dstack([GREY[0]] * 3))


@pytest.mark.parametrize("driver", ["PNG", "GTiff", "PNM"])
@pytest.mark.parametrize(("channels", "bits"), [(1, 8), (1, 12), (1, 14), (3, 12)])
def test_fewer_bits_than_a_file_states_are_refused(tmp_path, driver, channels, bits):
    options = {"photometric": "rgb"} if (driver, channels) == ("GTiff", 3) else {}
    path = write_deep(tmp_path / "a.ppm", GREY.repeat(channels, 0) << (bits - 8), driver=driver, **options)
    with pytest.raises(InputError, match=r"16-bit image .*a\.ppm"):
        read_image(path)


def write_deep(path, values, **options):
    count, height, width = values.shape
    with open_dataset(path, "w", count=count, height=height, width=width, dtype="uint16", **options) as file:
        file.write(values)
    return path


def test_help_does_not_wait_for_heavy_libraries():
    code = (
        "import sys, ablations.commands.arms; print({'torch', 'pandas', 'scipy', 'PIL'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"
