"""Arms that misbehave inside a job. Jobs import them from the working folder, as they would a user's."""

import os
import time

from ablations.models.attention import FullAttention

PASS = "a training pass"


class Watched(FullAttention):
    """Prints each training pass. DAWDLE slows a job's first attempt, so that a signal finds it training."""

    def forward(self, *arguments):
        if self.training and "SLURM_JOB_ID" in os.environ:
            print(PASS)
            if "DAWDLE" in os.environ and "SLURM_RESTART_COUNT" not in os.environ:
                time.sleep(float(os.environ["DAWDLE"]))
        return super().forward(*arguments)


class Faulty(FullAttention):
    def forward(self, *arguments):
        if os.environ.get("SLURM_PROCID") == "1":
            raise ArithmeticError("the second rank broke")
        return super().forward(*arguments)
