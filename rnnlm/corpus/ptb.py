"""The Penn Treebank, in Mikolov's preprocessing."""

import hashlib
import warnings
from pathlib import Path

from rnnlm.errors import InputError, RnnlmError, import_extra
from rnnlm.files import write_atomically

SHA256 = {
    "train": "fcea919f6cf83f35d4d00c6cbf08040d13d4155226340912e2fef9c9c4102cbf",
    "valid": "c9fe6985fe0d4ccb578183407d7668fc6066c20700cb4cf87d8ff1cc34df1bf2",
    "test": "dd65dff31e70846b2a6030a87482edcd5d199130cdcfa1f3dccbb033728deee0",
}


def install_ptb(directory: Path) -> list[Path]:
    """Write the files that `directory` lacks, and return all three. Nothing is overwritten."""
    paths = {part: directory / f"ptb.{part}.txt" for part in SHA256}
    for part, path in paths.items():
        if path.exists() and not (path.is_file() and _is_standard(part, path.read_bytes())):
            raise InputError(f"{path} is not the standard text: move it away, or choose another directory")
    for part, path in paths.items():
        if not path.exists():
            # The package's source has stray backslashes, and its training text one line end too many.
            with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
                treebank = import_extra("treebank", "ptb")
            content = treebank.penn[part].encode().rstrip(b"\n") + b"\n"
            if not _is_standard(part, content):
                raise RnnlmError(f"the treebank package's {part} text has the wrong checksum")
            directory.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content)
    return list(paths.values())


def _is_standard(part: str, content: bytes) -> bool:
    return hashlib.sha256(content).hexdigest() == SHA256[part]
