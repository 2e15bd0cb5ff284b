"""The errors that users can fix themselves."""


class InputError(ValueError):
    """A bad setting or file. Commands print the message without a traceback, so it names cause and fix."""

    def __init__(self, message: str, keys: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.keys = keys  # the settings or sections that can fix it


class ModelError(InputError):
    """A model refused its arguments. It knows them by their own names, not by their keys in the config."""
