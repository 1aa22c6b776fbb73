"""Keeping patients' names, which an export's folders and files often bear, out of the review and the status."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..dataset.scans import is_dicom
from ..dicom.files import case_name, dicom_files, file_code, holds_dicom, require_libraries
from ..report.page import censored


class PathHider:
    """Takes the paths at and under ``source`` out of a message. A file keeps its name, unless DICOM is there too."""

    def __init__(self, source: Path) -> None:
        self.source = source
        self._stand_ins: dict[str, str] = {}

    def __call__(self, message: str) -> str:
        self._stand_ins = self._stand_ins or self._list()
        for path in sorted((path for path in self._stand_ins if path in message), key=len, reverse=True):
            pattern = rf"(?<!\S){re.escape(path)}(?![\w/\\])"
            if os.sep not in path and Path(path).is_dir():  # its name may be a word of the sentence too
                pattern = rf"(?<=\d in ){pattern}|{pattern}(?=:)"
            message = re.sub(pattern, self._stand_ins[path].replace("\\", r"\\"), message)
        return message

    def _list(self) -> dict[str, str]:
        folders, files, visited = [], [] if self.source.is_dir() else [self.source], set()
        for folder, subfolders, names in os.walk(self.source, followlinks=True):
            if (target := os.path.realpath(folder)) in visited:
                subfolders.clear()
                continue
            visited.add(target)
            folders += [Path(folder), *(Path(folder, name) for name in subfolders)]
            files += [Path(folder, name) for name in names]
        is_export = any(path.suffix.lower() == ".zip" or is_dicom(path) for path in files)
        stand_ins = {str(path): "a folder" for path in folders}
        return stand_ins | {str(path): "a file" if is_export else path.name for path in files}


def code_named_cases(scans: Mapping[str, Sequence[Path]], source: Path, skip: Path | None, out: Path) -> dict[str, str]:
    """A code for each case that is named after a patient of the DICOM files that lie among the ``scans``.

    The table of identifiers beside ``out`` leads from the codes to the files.
    """
    if not holds_dicom(source, skip=skip):
        return {}
    require_libraries()
    from ..dicom.export import IDENTIFIERS, Export, read_files
    from ..dicom.identifiers import link_results

    private = read_files(dicom_files(source, skip=skip)).private
    codes = {case: case_name(file_code(paths[0])) for case, paths in scans.items() if censored(case, private) != case}
    if codes:
        rows = {path: (code, *[""] * len(IDENTIFIERS)) for case, code in codes.items() for path in scans[case]}
        link_results(out, Export(identifiers=rows))
    return codes
