"""The errors that users can fix themselves: bad input, and what the machine has run out of."""

import errno

SMALLER_STEP = (
    "Raise trainer.accumulate, which keeps the batch and the work saved so far, or set "
    "trainer.activation_checkpointing=true. If it was scoring, lower evaluation.batch_size."
)
GPU_MEMORY = f"The GPU ran out of memory.\n{SMALLER_STEP}"
MEMORY = f"The machine ran out of memory.\n{SMALLER_STEP}"
SHARED_MEMORY = (
    "The loader's workers ran out of shared memory.\n"
    "Lower trainer.workers, or enlarge /dev/shm: in Docker, with --shm-size."
)
WORKER_KILLED = (
    "A worker of the loader was killed, most likely for lack of memory.\n"
    "Lower trainer.workers, or ask for more memory. The same command then continues."
)
OPEN_FILES = "The process has too many open files.\nRaise the limit with ulimit -n, or lower trainer.workers."
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

# PyTorch raises all of these as RuntimeErrors, which only their words tell apart.
TORCH_WORDS = {
    "CUDA out of memory": GPU_MEMORY,
    "CUDA error: out of memory": GPU_MEMORY,
    "_STATUS_ALLOC_FAILED": GPU_MEMORY,  # cuBLAS and cuDNN
    "Too many open files": OPEN_FILES,
    "allocate shared memory": SHARED_MEMORY,
    "out of shared memory": SHARED_MEMORY,
    "file </torch_": SHARED_MEMORY,
    "can't allocate memory": MEMORY,
    "Cannot allocate memory": MEMORY,
    "std::bad_alloc": MEMORY,
    "is killed by signal: Killed": WORKER_KILLED,
}


class InputError(ValueError):
    """A bad setting or file. Commands print the message without a traceback, so it names cause and fix."""

    def __init__(self, message: str, keys: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.keys = keys  # the settings or sections that can fix it


class ModelError(InputError):
    """A model refused its arguments. It knows them by their own names, not by their keys in the config."""


def shortage(error: BaseException) -> str | None:
    """A message in place of the error's own, which may blame a valid file."""
    match error:
        case MemoryError() | OSError(errno=errno.ENOMEM):
            return MEMORY
        case OSError(errno=errno.EMFILE | errno.ENFILE):
            return OPEN_FILES
        case OSError() if error.errno in NO_ROOM:
            return (
                f"There is no room to write {error.filename or 'a file'}: {error.strerror}.\n"
                "Free some disk space. The same command then continues from the last saved step."
            )
        case RuntimeError() if found := [text for words, text in TORCH_WORDS.items() if words in str(error)]:
            return found[0]
    cause = error.__cause__ or error.__context__
    return None if cause is None else shortage(cause)
