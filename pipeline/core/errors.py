"""The failures that a user can act on. Each message names its subject and a remedy."""


class PipelineError(Exception):
    """Shown without a traceback; the command ends with `exit_status`."""

    exit_status = 3


class InputError(PipelineError):
    """A model, data set or option is unusable."""

    exit_status = 2


class MachineError(PipelineError):
    """The environment or the builder failed."""

    exit_status = 3


def one_line(error: object, limit: int = 400) -> str:
    """Another library's message, fit for quoting inside ours."""
    return " ".join(str(error).split())[:limit]
