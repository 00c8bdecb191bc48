"""What is left out of a release and its exports, and stays in the folder's private part: samples and absolute paths."""

import json
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.core.files import hash_file, write_atomic
from pipeline.core.locations import PATHS, in_every_string, path_remover, private_paths
from pipeline.core.output_folder import MANIFEST, PRIVATE, SAMPLES_PAGE, STATS, WORK
from pipeline.verify.report.schema import Report


def public_report(report: Report, paths: Iterable[Path]) -> Report:
    """Returns the report as its files show it. `paths` are those that the command was given."""
    shorten, values = path_remover(paths), report.model_dump(mode="json")
    for evaluation in filter(None, (values["evaluation"], values["simulation"])):
        # All else is the sample itself, or what the models made of it.
        evaluation["worst"] = [{"name": sample["name"], "loss": sample["loss"]} for sample in evaluation["worst"]]
    for step in filter(None, (values["next_step"], values["follow_up"])):
        step["command"] = shlex.join(map(shorten, shlex.split(step["command"])))  # quoting may split a path
    return Report.model_validate(in_every_string(shorten, values))


@dataclass
class PrivatePart:
    """What one command adds to the part of the output folder that stays on this machine."""

    files: dict[str, str] = field(default_factory=dict)  # recorded path: full path
    options: dict[str, dict[str, str]] = field(default_factory=dict)  # by the name of the file that records them
    samples_page: str | None = None

    def publish(self, out: Path, has_new_verdict: bool) -> None:
        """Updates it once the release is in place, and drops what belongs to an earlier one."""
        if self.samples_page:
            write_atomic(out / SAMPLES_PAGE, self.samples_page)
        elif has_new_verdict or not (out / MANIFEST).exists():
            (out / SAMPLES_PAGE).unlink(missing_ok=True)
        earlier = private_paths(out)
        files = {name: path for name, path in earlier["files"].items() if Path(str(path)).exists()} | self.files
        options = {}
        for name in (STATS, MANIFEST):
            if (out / name).is_file():
                digest = hash_file(out / name)
                options[digest] = self.options.get(name, earlier["options"].get(digest, {}))
        write_atomic(out / WORK / PRIVATE / PATHS, json.dumps({"files": files, "options": options}))
