"""What the gate finds besides the task's metric, as plain data."""

from typing import Literal

from pydantic import Field

from pipeline.core.formats import Record

Status = Literal["pass", "warn", "fail"]
Cause = Literal[
    "engine",
    "interface",
    "non-finite",
    "swapped outputs",
    "mixed ranges",
    "clipping",
    "coarse scale",
    "changed graph",
    "layer",
    "gradual",
    "output",
]


class Check(Record):
    """One condition of the release. Only "fail" decides the verdict; "warn" is informational."""

    name: str  # a stable key
    status: Status
    message: str
    value: float | None = None
    limit: float | None = None
    remedy: str = ""


def checked(
    name: str,
    passed: bool,
    message: str,
    remedy: str,
    value: float | None = None,
    limit: float | None = None,
    otherwise: Status = "fail",
) -> Check:
    """Returns a check with the status "pass", or else with the status `otherwise` and the remedy."""
    status = "pass" if passed else otherwise
    return Check(name=name, status=status, message=message, value=value, limit=limit, remedy="" if passed else remedy)


class Clipping(Record):
    """The range, clipping and SQNR of one activation quantizer on the validation data."""

    tensor: str
    low: float
    high: float
    share: float  # of the values, beyond that range
    sqnr: float  # of the quantizer alone


class Probe(Record):
    """Per-layer and per-quantizer error of a candidate, on a few validation samples."""

    samples: int = 0
    layer_sqnr: dict[str, float] = Field(default_factory=dict)  # accumulated, at the output of each weighted node
    quantizers: list[Clipping] = Field(default_factory=list)


class Suspect(Record):
    """A layer that adds much error, with the SQNR at its input and output."""

    node: str
    op: str
    sqnr_before: float
    sqnr_after: float


class Diagnosis(Record):
    """Where and why a failed candidate first diverges from the float model. Names are the float model's."""

    cause: Cause
    message: str
    remedy: str
    node: str | None = None
    op: str | None = None
    tensor: str | None = None
    layers: list[str] = Field(default_factory=list)  # those to keep in float
    suspects: list[Suspect] = Field(default_factory=list)  # the layers that add the most error, worst first


class NextStep(Record):
    """What to do about a failed release, given how it was made."""

    checks: list[str]  # the failed checks that it is for
    text: str
    command: str = ""  # for a POSIX shell; empty where no option helps
    certain: bool = False  # the command is sure to mend these checks


class Speed(Record):
    """Median times of one batch on ONNX Runtime, from interleaved runs."""

    float_ms: float
    candidate_ms: float
    runs: int

    @property
    def speedup(self) -> float:
        return self.float_ms / self.candidate_ms
