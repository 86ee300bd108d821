"""The one exception of the emulator."""


class EmulatorError(Exception):
    """A kernel did not compile, broke a limit of the device, or did what is undefined."""
