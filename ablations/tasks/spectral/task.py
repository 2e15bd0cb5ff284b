"""The spectral task: its stages, and how the config becomes their models."""

import copy
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig

from ablations.config.constructors import building, construct
from ablations.config.keys import plain, with_values
from ablations.data.chips import Chips
from ablations.data.dataset import ImageDataset, Statistics
from ablations.data.fixed_masks import MaskedScene
from ablations.data.scan import ScannedDataset
from ablations.identity.hashing import fingerprint
from ablations.models.attention import SparseAttention
from ablations.models.initialisation import digests, initialise
from ablations.models.spectral.autoencoder import MaskedAutoencoder
from ablations.models.spectral.checkpoints import save_encoder
from ablations.models.spectral.encoder import SpectralEncoder
from ablations.models.spectral.heads import READOUTS, Classifier, Segmenter, UpsamplingHead
from ablations.models.spectral.transformer import GLOBAL_SUMMARY, REAL_TOKENS, GridTransformer
from ablations.operators.checks import head_check, input_size_checks
from ablations.operators.grid_task import GridTask
from ablations.store.records import write_record
from ablations.store.result import Scores
from ablations.store.study import Check
from ablations.task import Evaluator, Hardware, InputError, StageModule, build_data, load_weights, shared
from ablations.tasks.spectral.baselines import baselines
from ablations.tasks.spectral.batches import SpectralBatches
from ablations.tasks.spectral.evaluation import SpectralEvaluation
from ablations.tasks.spectral.modules import Pretraining, Segmentation, SpectralModule, Tagging
from ablations.tasks.spectral.picture import draw_prediction, draw_tags
from ablations.tasks.spectral.schema import CONVENTIONS, SCHEMA
from ablations.tasks.spectral.stored_encoder import describe_inputs, stored_encoder

BASELINES: dict[str, dict[str, Scores]] = {}  # by data and samples: the runs of a study share them


class SpectralTask(GridTask):
    schema = SCHEMA
    evaluation = SpectralEvaluation

    def __init__(self, config: DictConfig, hardware: Hardware, dataset: ImageDataset | None = None) -> None:
        super().__init__(config, hardware)
        data = dataset or self.build_dataset(config)
        self.hashes_all_data = isinstance(data, ScannedDataset)
        if config.data.get("train_bands") == "all" and "id" in data.band_sets:
            data = shared(with_all_bands, data)
        shared(type(data).check_trainable, data)
        self.dataset, self.multi_label = data, bool(data.classes and data.classes.multi_label)
        trained = {"pretrain": config.pretrain.steps != 0, "finetune": data.classes is not None}
        self.stages = [stage for stage in self.stages if trained[stage]]
        segments = trained["finetune"] and not self.multi_label
        self.has_conv_head = segments and config.finetune.get("head") == "conv"
        self.refuse_misfits(trains=dataset is None)  # mere scoring brings adapted data
        kinds = ["map"] if self.multi_label else ["miou", "oa", "aa", "kappa"] if data.classes else []
        self.metrics = [f"test/{name}/{kind}" for name in data.band_sets for kind in (*kinds, "loss")]
        # Data that other runs share may have been checked before, and so hold a note twice.
        self.notices = list(dict.fromkeys([*data.notices, *self.overlap()]))

        self.stored, self.source = stored_encoder(config)
        self.stored_statistics = self.source.statistics_for(data) if self.source else None
        if self.stored:
            stored = self.stored.architecture
            self.config = with_values(config, {f"model.{key}": getattr(stored, key) for key in CONVENTIONS})
        if self.source and self.source.split_anew(data):
            self.notices.append(
                "init_from was trained on these images under another split, so it has seen val and test "
                f"pixels{' and their labels' if self.source.classes else ', without labels'}."
            )
        if config.attn.get("attn_drop") and config.arm == "full" and hardware.accelerator == "cpu":
            self.notices.append(
                "On a CPU, attn.attn_drop takes full attention off its fused kernel, which inflates its time "
                "and memory. Set attn.attn_drop=0 to compare costs."
            )
        self.try_settings(self.transformers, self.has_conv_head)
        if self.selects_tiles:
            self.metrics.append(f"test/{next(iter(data.band_sets))}/mass_recall")
            self.note_padding(sum(self.batches(self.stages[-1]).band_counts) // 2)

    @staticmethod
    def build_dataset(config: DictConfig) -> ImageDataset:
        # `train_bands` concerns training, and so is no argument of a data set.
        data = build_data({key: value for key, value in plain(config.data).items() if key != "train_bands"})
        if not isinstance(data, ImageDataset):
            raise InputError("task=spectral cannot use video or synthetic grids. Set data=scene or chips.")
        return data

    def refuse_misfits(self, trains: bool) -> None:
        config, window = self.config, self.dataset.window
        if not self.stages:
            raise InputError("Without labels or pretraining, there is nothing to train. Set data.labels.")
        if self.multi_label and config.finetune.mosaic:
            raise InputError("A mosaic has no single set of labels to predict. Set finetune.mosaic=null.")
        mosaics = {f"{stage}.mosaic": config[stage].mosaic for stage in self.stages}
        for key, side in {"model.patch_size": config.model.patch_size, **mosaics}.items():
            if side and window % side:
                raise InputError(f"{key}={side} does not divide data.window={window}. Change one of the two.")
        passes, allowed = self.hardware.ranks * config.trainer.accumulate, self.most_pieces(self.stages[-1])
        if trains and self.has_conv_head and allowed % passes:
            raise InputError(
                f"The head's BatchNorm uses {allowed} equal sub-batches, which nodes x devices x "
                f"trainer.accumulate = {passes} cannot share. "
                f"Make finetune.norm_pieces a multiple of {passes}."
            )

    def transformers(self) -> list[GridTransformer]:
        parts = [part for stage in self.stages for part in self.network(stage).children()]
        return [part for part in parts if isinstance(part, GridTransformer)]

    def stacks(self) -> list[DictConfig]:
        return [self.config.model, self.config.decoder] if "pretrain" in self.stages else [self.config.model]

    def most_pieces(self, stage: str) -> int:
        settings = self.config[stage]
        if stage == "finetune" and self.has_conv_head:
            return min(settings.get("norm_pieces") or 1, settings.batch_size)
        return super().most_pieces(stage)

    def network(self, stage: str) -> torch.nn.Module:
        config = self.config
        if config[stage].get("dropout") is False:
            rates = [f"attn.{key}" for key in ("attn_drop", "proj_drop") if key in config.attn]
            config = with_values(config, dict.fromkeys(["model.drop_path", "model.mlp_drop", *rates], 0.0))
        with building("model", "attn"):
            encoder = SpectralEncoder(*self.architecture_and_arm(config))
        if stage == "pretrain":
            with building("decoder", "attn"):
                return construct("decoder", MaskedAutoencoder, encoder, **plain(config.decoder))
        assert self.dataset.classes is not None
        encoder.requires_grad_(not config.finetune.freeze_encoder)
        classes, head = len(self.dataset.classes.names), None
        if self.multi_label:
            return Classifier(encoder, classes)
        if self.has_conv_head:
            sub_batch_size = config.finetune.batch_size // self.most_pieces(stage)
            with building("model.patch_size", "finetune.head"):
                head = UpsamplingHead(config.model.dim, classes, config.model.patch_size, sub_batch_size)
        return Segmenter(encoder, classes, config.finetune.readout, head)

    def data_identity(self, stage: str) -> dict[str, Any]:
        return self.dataset.identity(stage)

    def model_identity(self, stage: str) -> dict[str, Any]:
        return {
            "init_from": self.stored and shared(digests, self.stored),
            "train_bands": self.config.data.get("train_bands"),
            "statistics": self.dataset.statistics_identity(self.stages, self.stored_statistics),
        }

    def statistics(self) -> Statistics:
        return self.dataset.normalisation(self.stages, self.stored_statistics)

    def batches(self, stage: str) -> SpectralBatches:
        return SpectralBatches(self.dataset, stage, self.config, self.statistics())

    def module(self, stage: str) -> SpectralModule:
        kind = Pretraining if stage == "pretrain" else Tagging if self.multi_label else Segmentation
        return kind(self.network(stage), self.batches(stage))

    def initialise(self, module: StageModule, earlier: Path | None, device: torch.device) -> None:
        assert isinstance(module, SpectralModule)
        network, seed = module.network, self.config.seed
        module.initial_weights, module.notes["fusion_scales"] = initialise(network, seed), {}
        if self.config[module.batches.stage].get("dropout") is False:
            for layer in module.modules():  # a user's operator may have further ones
                if isinstance(layer, torch.nn.Dropout):
                    layer.p = 0.0
        module.to(device)
        if earlier is not None:
            weights = load_weights(earlier).items()
            kept = {key.removeprefix("encoder."): one for key, one in weights if key.startswith("encoder.")}
            module.encoder.load_state_dict(kept)
        elif self.stored is not None:
            module.encoder.load_state_dict(self.stored.state_dict())
            module.initial_weights = digests(network)
        else:
            self.calibrate(module)

    def checks(self, module: StageModule) -> list[Check]:
        return [*super().checks(module), *(Check("Leakage", "warning", text) for text in self.overlap())]

    def head_checks(self) -> list[Check]:
        if self.selects_tiles:
            return []
        read = GLOBAL_SUMMARY if self.multi_label else READOUTS[self.config.finetune.readout]
        subject = self.under_test(self.config, self.hardware)
        counts = {len(bands) for bands in self.dataset.band_sets.values()}  # the test shows each set whole
        for count in sorted(counts, reverse=True):
            if failure := next(input_size_checks(subject, count), None):
                return [failure]
        return [] if "finetune" not in self.stages or read == REAL_TOKENS else [head_check(subject, read)]

    def overlap(self) -> list[str]:
        """What fixed masks, or chips with `allow_leaks`, let training see of the held-out pixels."""
        if isinstance(self.dataset, Chips) and self.dataset.allow_leaks:
            return self.dataset.shared_ground()
        if not isinstance(self.dataset, MaskedScene):
            return []
        stages = [self.config[stage] for stage in self.stages]
        sides = [one.mosaic or (self.dataset.window if one.random_crops else 0) for one in stages]
        if not (shown := self.dataset.shown_test_fraction(max(sides) // 2)):
            return []
        advice = "Read the scores beside the nearest-label rule."
        return [f"Training windows show {shown:.1%} of the test pixels, though never their labels. {advice}"]

    def validation_metric(self, stage: str, test_metric: str) -> str:
        return "val/id/loss" if stage == "pretrain" else f"val/id/{test_metric.split('/')[2]}"

    def costs(self, module: StageModule) -> dict[str, float]:
        assert isinstance(module, SpectralModule)
        bands, grid = sum(module.batches.band_counts) // 2, self.patch_grid(self.config)
        network, arm, sample = module.network, module.encoder.operator, (bands, grid[0] * grid[1], grid)
        if isinstance(network, MaskedAutoencoder):
            visible = module.batches.visible_counts(bands)
            windows, flops = 1, network.flops(bands, grid, *visible)
            seen = (*visible, grid if visible[1] == sample[1] else None)
            passes = [(network.encoder, seen), (network.decoder, sample)]
        else:
            assert isinstance(network, Segmenter | Classifier)
            windows = (module.batches.size // self.dataset.window) ** 2
            flops, passes = network.flops(bands, grid), [(network.encoder, sample)]
        costs = {"flops": float(windows * flops)}
        if isinstance(arm, SparseAttention):
            padding = sum(self.padding_flops(stack, *shape) for stack, shape in passes)
            costs |= {"padded_flops": windows * (flops + padding), "tile_density": arm.tile_density(*sample)}
        return costs

    def leaks(self) -> list[str]:
        inherited = self.source and self.source.classes and self.source.split_anew(self.dataset)
        labels = ["the labels that init_from was trained on, under another split"] if inherited else []
        return self.dataset.leaks(self.stages) + labels

    def draw(self, module: StageModule, evaluator: Evaluator, folder: Path) -> None:
        if isinstance(module, Segmentation):
            draw_prediction(module, evaluator, folder / "prediction.png")
            if evaluator.ranks.leads and module.confusions:
                write_record(folder / "confusion.json", next(iter(module.confusions.values())))
        elif isinstance(module, Tagging):
            draw_tags(module, evaluator, folder / "prediction.png")

    def export(self, module: StageModule, folder: Path) -> None:
        assert isinstance(module, SpectralModule)
        save_encoder(
            module.network.encoder, folder / "encoder", describe_inputs(self.dataset, self.statistics())
        )

    def references(self, split: str, evaluator: Evaluator) -> dict[str, Scores]:
        if self.dataset.classes is None or self.multi_label:
            return {}
        samples = evaluator.samples(split, len(self.dataset.tiles("finetune", split)))
        statistics = [values.tolist() for values in self.statistics()]
        key = fingerprint([self.data_fingerprint(), split, samples, list(self.dataset.band_sets), statistics])
        if key not in BASELINES:
            BASELINES[key] = baselines(self.dataset, split, samples)
        return BASELINES[key]


def with_all_bands(dataset: ImageDataset) -> ImageDataset:
    trained_on_all = copy.copy(dataset)  # other runs share the original
    trained_on_all.band_sets = dict.fromkeys(["id", "all"], dataset.band_sets["all"])
    return trained_on_all
