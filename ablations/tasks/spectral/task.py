"""The spectral task: its stages, and how the config becomes their models."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig

from ablations.config.constructors import building, construct
from ablations.config.keys import plain, with_values
from ablations.data.chips import Chips
from ablations.data.fixed_masks import MaskedScene
from ablations.data.imagery import Imagery, Statistics
from ablations.data.scan import ScannedImagery
from ablations.errors import InputError
from ablations.identity.hashing import fingerprint
from ablations.models.attention import SparseAttention
from ablations.models.attention.base import PatchGrid
from ablations.models.initialisation import digests, initialise
from ablations.models.spectral.autoencoder import MaskedAutoencoder
from ablations.models.spectral.calibration import calibrate_fusion
from ablations.models.spectral.checkpoints import save_encoder
from ablations.models.spectral.encoder import SpectralEncoder
from ablations.models.spectral.heads import READOUTS, Classifier, Segmenter
from ablations.models.spectral.transformer import GLOBAL_SUMMARY, REAL_TOKENS, Architecture, GridTransformer
from ablations.models.spectral.upsampling import UpsamplingHead
from ablations.operators.checks import size_checks
from ablations.operators.grid_task import GridTask
from ablations.operators.reach import head_check
from ablations.operators.shipped_checks import scale_checks, structure_checks
from ablations.store.confusion import write_confusion
from ablations.store.result import Scores
from ablations.store.study import Check
from ablations.task import load_weights, shared
from ablations.tasks.spectral.bands import build_imagery, with_train_bands
from ablations.tasks.spectral.baselines import baselines
from ablations.tasks.spectral.batches import SpectralBatches
from ablations.tasks.spectral.evaluation import SpectralEvaluation
from ablations.tasks.spectral.init_from import stored_encoder
from ablations.tasks.spectral.inputs import Inputs
from ablations.tasks.spectral.modules import Pretraining, Segmentation, SpectralModule, Tagging
from ablations.tasks.spectral.picture import draw_prediction, draw_tags
from ablations.tasks.spectral.schema import CONVENTIONS, SCHEMA
from ablations.training.evaluation import Evaluator
from ablations.training.hardware import Hardware
from ablations.training.module import StageModule

BASELINES: dict[str, dict[str, Scores]] = {}  # by data and samples: the runs of a study share them


class SpectralTask(GridTask):
    schema = SCHEMA
    evaluation = SpectralEvaluation

    def __init__(self, config: DictConfig, hardware: Hardware, imagery: Imagery | None = None) -> None:
        super().__init__(config, hardware)
        self.imagery: Imagery = imagery or build_imagery(config.data)
        if not isinstance(self.imagery, Imagery):
            raise InputError(
                "task=spectral cannot use video or synthetic grids. Set data=indian_pines, scene or chips."
            )
        self.hashes_all_data = isinstance(self.imagery, ScannedImagery)
        self.imagery = with_train_bands(self.imagery, config.data)
        shared(type(self.imagery).check_trainable, self.imagery)
        self.notices = list(dict.fromkeys(self.imagery.notices))  # it may have been checked before
        labelled = self.imagery.classes is not None
        trained = {"pretrain": config.pretrain.steps != 0, "finetune": labelled}
        self.stages = [stage for stage in self.stages if trained[stage]]
        if not self.stages:
            raise InputError(
                "The data has no labels, and pretraining is skipped: nothing to train. Set data.labels."
            )
        self.multi_label = bool(self.imagery.classes and self.imagery.classes.multi_label)
        if self.multi_label and config.finetune.mosaic:
            raise InputError(
                "A mosaic has no single set of labels, which this task needs. Set finetune.mosaic=null."
            )
        kinds = [
            *(["map"] if self.multi_label else ["miou", "oa", "aa", "kappa"] if labelled else []),
            "loss",
        ]
        self.metrics = [f"test/{name}/{kind}" for name in self.imagery.band_sets for kind in kinds]
        if self.selects_tiles:
            self.metrics.append(f"test/{next(iter(self.imagery.band_sets))}/mass_recall")

        window = self.imagery.window
        sides = {"model.patch_size": config.model.patch_size}
        for key, side in (sides | {f"{stage}.mosaic": config[stage].mosaic for stage in self.stages}).items():
            if side and window % side:
                raise InputError(f"{key}={side} does not divide data.window={window}. Change one of the two.")
        pieces, allowed = hardware.ranks * config.trainer.accumulate, self.most_pieces(self.stages[-1])
        if imagery is None and self.has_conv_head and allowed % pieces:  # mere scoring brings its own imagery
            raise InputError(
                f"The head's BatchNorm sees a batch as {allowed} equal pieces, which nodes x devices x "
                f"trainer.accumulate = {pieces} cannot share. "
                f"Make finetune.norm_pieces a multiple of {pieces}."
            )
        self.notices += [text for text in self.overlap() if text not in self.notices]
        self.stored: SpectralEncoder | None = None
        self.source: Inputs | None = None
        if config.init_from:
            self.stored, self.source = stored_encoder(config)
            stored = self.stored.architecture
            self.config = with_values(config, {f"model.{key}": getattr(stored, key) for key in CONVENTIONS})
        if self.source and self.source.split_anew(self.imagery):
            self.notices.append(
                "init_from was trained on these images under another split, so it has seen val and test "
                f"pixels{' and their labels' if self.source.classes else ', without labels'}."
            )
        if config.attn.get("attn_drop") and config.arm == "full" and hardware.accelerator == "cpu":
            self.notices.append(
                "On a CPU, attn.attn_drop takes full attention off its fused kernel, which inflates its time "
                "and memory. Set attn.attn_drop=0 to compare costs."
            )
        self.stored_digests = digests(self.stored) if self.stored else None
        self.try_settings(self.transformers, self.has_conv_head)
        if self.selects_tiles:
            self.notice_padding(sum(self.batches(self.stages[-1]).band_counts) // 2)

    def transformers(self) -> list[GridTransformer]:
        parts = [part for stage in self.stages for part in self.network(stage).children()]
        return [part for part in parts if isinstance(part, GridTransformer)]

    @classmethod
    def architecture(cls, config: DictConfig) -> Architecture:
        return construct("model", Architecture, **plain(config.model))

    @classmethod
    def patch_grid(cls, config: DictConfig) -> PatchGrid:
        side = max(config.data.window // config.model.patch_size, 1)
        return side, side

    def stacks(self) -> list[DictConfig]:
        return [self.config.model, self.config.decoder] if "pretrain" in self.stages else [self.config.model]

    @property
    def has_conv_head(self) -> bool:
        segments = "finetune" in self.stages and not self.multi_label
        return segments and self.config.finetune.get("head") == "conv"

    def has_dropout(self, stage: str) -> bool:
        return self.config[stage].get("dropout") is not False

    def most_pieces(self, stage: str) -> int:
        settings = self.config[stage]
        if stage == "finetune" and self.has_conv_head:
            return min(settings.get("norm_pieces") or 1, settings.batch_size)
        return super().most_pieces(stage)

    def network(self, stage: str) -> torch.nn.Module:
        config = self.config if self.has_dropout(stage) else without_dropout(self.config)
        with building("model", "attn"):
            encoder = SpectralEncoder(*self.architecture_and_arm(config))
        if stage == "pretrain":
            with building("decoder", "attn"):
                return construct("decoder", MaskedAutoencoder, encoder, **plain(config.decoder))
        assert self.imagery.classes is not None
        encoder.requires_grad_(not config.finetune.freeze_encoder)
        classes, head = len(self.imagery.classes.names), None
        if self.multi_label:
            return Classifier(encoder, classes)
        if self.has_conv_head:
            piece_size = config.finetune.batch_size // self.most_pieces(stage)
            with building("model.patch_size", "finetune.head"):
                head = UpsamplingHead(config.model.dim, classes, config.model.patch_size, piece_size)
        return Segmenter(encoder, classes, config.finetune.readout, head)

    def data_identity(self, stage: str) -> dict[str, Any]:
        return self.imagery.identity(stage)

    def model_identity(self, stage: str) -> dict[str, Any]:
        return {
            "init_from": self.stored_digests,
            "train_bands": self.config.data.get("train_bands"),
            "statistics": self.imagery.statistics_identity(self.stages, self.stored_statistics()),
        }

    def stored_statistics(self) -> Statistics | None:
        return self.source.statistics_for(self.imagery) if self.source else None

    def statistics(self) -> Statistics:
        return self.imagery.normalisation(self.stages, self.stored_statistics())

    def batches(self, stage: str) -> SpectralBatches:
        config, model = self.config, self.config.model
        return SpectralBatches(
            self.imagery,
            stage,
            config[stage],
            config.seed,
            model.patch_size,
            model.input_scaling,
            self.statistics(),
        )

    def module(self, stage: str) -> SpectralModule:
        kind = Pretraining if stage == "pretrain" else Tagging if self.multi_label else Segmentation
        return kind(self.network(stage), self.batches(stage))

    def initialise(self, module: StageModule, earlier: Path | None, device: torch.device) -> None:
        assert isinstance(module, SpectralModule)
        module.initial_weights = initialise(module.network, self.config.seed)
        if not self.has_dropout(module.batches.stage):
            for layer in module.modules():  # a user's operator may have some of its own
                if isinstance(layer, torch.nn.Dropout):
                    layer.p = 0.0
        module.notes["fusion_scales"] = {}
        module.to(device)
        if earlier is not None:
            weights = load_weights(earlier).items()
            encoder_of(module).load_state_dict(
                {
                    name.removeprefix("encoder."): value
                    for name, value in weights
                    if name.startswith("encoder.")
                }
            )
        elif self.stored is not None:
            encoder_of(module).load_state_dict(self.stored.state_dict())
            module.initial_weights = digests(module.network)
        else:
            forward = partial(module.run, module.on_device(module.batches.first()))
            with building("attn"):
                module.notes["fusion_scales"] = calibrate_fusion(module.network, forward, self.config.seed)

    def checks(self, module: StageModule) -> list[Check]:
        assert isinstance(module, SpectralModule)
        arm, forward = (
            encoder_of(module).operator,
            partial(module.run, module.on_device(module.batches.first())),
        )
        scale = [] if self.stored else scale_checks(module.network, forward, arm, self.config.seed)
        overlap = [Check("Leakage", "warning", text) for text in self.overlap()]
        return [*scale, *structure_checks(arm), *overlap]

    def head_checks(self) -> list[Check]:
        read = GLOBAL_SUMMARY if self.multi_label else READOUTS[self.config.finetune.readout]
        if self.selects_tiles:
            return []
        subject = self.under_test(self.config, self.hardware)
        counts = {len(bands) for bands in self.imagery.band_sets.values()}  # the test shows each set whole
        if failures := [
            check for count in sorted(counts, reverse=True) for check in size_checks(subject, count)
        ]:
            return failures[:1]
        return [] if "finetune" not in self.stages or read == REAL_TOKENS else [head_check(subject, read)]

    def overlap(self) -> list[str]:
        """What fixed masks, or chips with `allow_leaks`, let training see of the held-out pixels."""
        if isinstance(self.imagery, Chips) and self.imagery.allow_leaks:
            return self.imagery.shared_ground()
        if not isinstance(self.imagery, MaskedScene):
            return []
        stages = [self.config[stage] for stage in self.stages]
        sides = [one.mosaic or (self.imagery.window if one.random_crops else 0) for one in stages]
        share = self.imagery.shown_test_share(max(sides) // 2)
        advice = "Read the scores beside the nearest-label rule."
        return (
            [f"Training windows show {share:.1%} of the test pixels, though never their labels. {advice}"]
            if share
            else []
        )

    def validation_metric(self, stage: str, test_metric: str) -> str:
        return "val/id/loss" if stage == "pretrain" else f"val/id/{test_metric.split('/')[2]}"

    def costs(self, module: StageModule) -> dict[str, float]:
        assert isinstance(module, SpectralModule)
        bands = sum(module.batches.band_counts) // 2
        side = self.imagery.window // self.config.model.patch_size
        network, arm = module.network, encoder_of(module).operator
        whole = bands, side**2, (side, side)
        if isinstance(network, MaskedAutoencoder):
            visible = module.batches.visible_counts(bands)
            windows, flops = 1, network.flops(bands, (side, side), *visible)
            seen = (*visible, (side, side) if visible[1] == side**2 else None)
            passes = [(network.encoder, seen), (network.decoder, whole)]
        else:
            assert isinstance(network, Segmenter | Classifier)
            windows = (module.batches.size // self.imagery.window) ** 2
            flops, passes = network.flops(bands, (side, side)), [(network.encoder, whole)]
        costs = {"flops": float(windows * flops)}
        if isinstance(arm, SparseAttention):
            padding = sum(self.padding_flops(stack, *sample) for stack, sample in passes)
            costs |= {"padded_flops": windows * (flops + padding), "tile_density": arm.tile_density(*whole)}
        return costs

    def leaks(self) -> list[str]:
        inherited = self.source and self.source.classes and self.source.split_anew(self.imagery)
        labels = ["the labels that init_from was trained on, under another split"] if inherited else []
        return self.imagery.leaks(self.stages) + labels

    def draw(self, module: StageModule, evaluator: Evaluator, folder: Path) -> None:
        if isinstance(module, Segmentation):
            draw_prediction(module, evaluator, folder / "prediction.png")
            if evaluator.ranks.leads and module.confusion:
                write_confusion(folder, module.confusion)
        elif isinstance(module, Tagging):
            draw_tags(module, evaluator, folder / "prediction.png")

    def export(self, module: StageModule, folder: Path) -> None:
        imagery = self.imagery
        inputs = Inputs(
            imagery.wavelengths_nm, self.statistics(), imagery.resolution_m, imagery.classes, imagery.origin
        )
        save_encoder(encoder_of(module), folder / "encoder", inputs.to_json())

    def baselines(self, evaluator: Evaluator) -> dict[str, Scores]:
        return self.references("test", evaluator)

    def validation_baselines(self, evaluator: Evaluator) -> dict[str, Scores]:
        return self.references("val", evaluator)

    def references(self, split: str, evaluator: Evaluator) -> dict[str, Scores]:
        if self.imagery.classes is None or self.multi_label:
            return {}
        samples = evaluator.samples(split, len(self.imagery.tiles("finetune", split)))
        key = fingerprint(
            [
                self.data_fingerprint(),
                split,
                samples,
                list(self.imagery.band_sets),
                [values.tolist() for values in self.statistics()],
            ]
        )
        if key not in BASELINES:
            BASELINES[key] = baselines(self.imagery, split, samples)
        return BASELINES[key]


def encoder_of(module: StageModule) -> SpectralEncoder:
    encoder = module.network.encoder
    assert isinstance(encoder, SpectralEncoder)
    return encoder


def without_dropout(config: DictConfig) -> DictConfig:
    rates = [f"attn.{key}" for key in ("attn_drop", "proj_drop") if key in config.attn]
    return with_values(config, dict.fromkeys(["model.drop_path", "model.mlp_drop", *rates], 0.0))
