"""The part of an output folder that stays on this machine: the page of samples, and the full paths."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.core.files import hash_file, write_atomic
from pipeline.core.locations import PATHS, private_paths
from pipeline.core.output_folder import MANIFEST, PRIVATE, SAMPLES_PAGE, STATS, WORK


@dataclass
class PrivatePart:
    """What one command adds to it."""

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
