"""Which copies of a run W&B has, going by the `wandb` folder in the run's own."""

import os
import tempfile
from pathlib import Path
from typing import Any

from ablations.identity.hashing import fingerprint
from ablations.store.migrations import has_earlier_receipt


class Copies:
    """Those with one W&B id. An empty receipt names the mode and destination of each that is complete."""

    def __init__(self, folder: Path, run_id: str, settings: dict[str, Any], recorded: dict[str, Any]) -> None:
        """`settings` is the command's `wandb` section, and `recorded` that of the run's result."""
        self.folder, self.mode = folder, settings["mode"]
        destination = fingerprint([settings["entity"] or os.environ.get("WANDB_ENTITY"), settings["project"]])
        self.receipt = folder / f"{run_id}.{self.mode}-{destination}-complete"
        self.complete = self.receipt.exists() or has_earlier_receipt(folder, run_id, settings, recorded)
        any_offline_is_complete = any(folder.glob(f"{run_id}.offline*-complete"))
        self.partial = [] if any_offline_is_complete else list(folder.glob(f"offline-run-*-{run_id}"))

    def mark_begun(self) -> None:
        if self.mode == "offline":
            self.supersede_partial()

    def mark_complete(self) -> None:
        self.receipt.touch()
        self.supersede_partial()

    def supersede_partial(self) -> None:
        """An offline run cannot be continued, and two folders with one id would sync over each other."""
        aside = self.folder / "superseded"
        while self.partial:
            aside.mkdir(exist_ok=True)
            self.partial.pop().rename(tempfile.mkdtemp(prefix="attempt-", dir=aside))
