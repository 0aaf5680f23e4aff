"""Every error and warning that unigraph raises. Each message gives a cause and a remedy."""


class UnigraphError(RuntimeError):
    """The base of unigraph's errors. Bad arguments are `ValueError` or `TypeError` instead."""


class GraphStateError(UnigraphError):
    """A call that the graph's or the thread's present state does not allow."""


class CaptureError(UnigraphError):
    """The work could not be captured. The capture was discarded."""


class PoolError(UnigraphError):
    """A pool was given to a graph of another backend or device."""


class BackendUnavailableError(UnigraphError):
    """A backend cannot run here."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(f"{reason}. {remedy}." if remedy else reason)
        self.reason = reason
        self.remedy = remedy


class UnsupportedError(UnigraphError):
    """Something that this backend, or this graph, cannot do."""


class VerificationError(UnigraphError):
    """A replay and an eager run disagreed."""


class ConfigError(UnigraphError):
    """A setting, or the file that holds it, is wrong."""


class UnigraphWarning(UserWarning):
    """The category of all of unigraph's warnings."""
