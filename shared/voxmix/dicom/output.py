"""Writing a mask as DICOM, in the study of its scan, and telling later whether that file is up to date."""

import hashlib
import io
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path

from pydicom import Dataset, uid
from pydicom.charset import python_encoding

from .. import __version__
from ..dataset.structure_template import Template, fitted
from ..errors import VoxmixError
from ..image.stamp import STAMP_FORMAT, TRAINED_ON, in_the_way, model_of
from ..image.structures import Voxels, by_value
from ..image.volume import Volume
from ..util.files import atomic
from .files import named
from .reading import parsing, read_header, text
from .rtstruct import build_rtstruct
from .seg import build_seg
from .series import Series

_BUILDERS = {"rtstruct": build_rtstruct, "seg": build_seg}
_ALWAYS_COPIED = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyInstanceUID", "StudyDate", "StudyTime"),
    *("StudyID", "AccessionNumber", "ReferringPhysicianName", "PositionReferenceIndicator"),
)
_COPIED_IF_PRESENT = ("IssuerOfPatientID", "StudyDescription")
_BLANK = "0" * 16
#: As in a NIfTI mask: the origin, then a hash that shows an edit. The hash is of the file with zeros in its place.
_STAMP = re.compile(STAMP_FORMAT.encode() + rb" (\S+) ([0-9a-f]{16})")


def write_dicom(
    path: Path,
    kind: str,
    series: Series,
    mask: Volume | Mapping[int, Voxels],
    labels: Mapping[int, str],
    *,
    template: Template | None = None,
    origin: str | None = None,
    warnings: Sequence[str] = (),
    trained_on: bool = False,
) -> None:
    """Write ``"rtstruct"`` or ``"seg"``.

    ``mask`` is a label map on the series' grid in any axis order, or each organ's voxels on that grid by its value.
    """
    if isinstance(mask, Volume):
        mask = mask.oriented(series.grid.axes)
        if not mask.same_grid(series.grid):
            raise VoxmixError(f"{series.case}: the mask is not on the grid of its series. Resample it to that grid.")
        mask = by_value(mask.array)
    drawn = {value: voxels.on_slices(series.grid) for value, voxels in mask.items()}
    template = _with_model(template or Template(), origin)
    organs = {organ: drawn.get(value) for value, organ in template.appearances(labels).items()}
    first, stream = series.slices[0], io.BytesIO()
    with parsing(first.path):
        source = read_header(first.path)
        common = _common(source, bool(warnings))
        if not (first.frame and first.uid and common.StudyInstanceUID):
            raise VoxmixError(
                f"{named(first.path)}: has no study or frame of reference or image UID to refer to. "
                "Export it again with its UIDs, or choose --format nifti."
            )
        common.SoftwareVersions = [__version__, f"{STAMP_FORMAT} {origin or '-'} {_BLANK}", *[TRAINED_ON] * trained_on]
        dataset = _BUILDERS[kind](series, organs, common, template)
        model, state = f"{template.model} {template.version}", ", WITH WARNINGS" if warnings else ", unapproved"
        setattr(dataset, "StructureSetName" if kind == "rtstruct" else "ContentDescription", model + state)
        remarks = " ".join([f"{model}. Research software, not a medical device. Check every contour.", *warnings])
        remarks = remarks.replace("\\", " ").encode()[:1024].decode(errors="ignore")
        names = "".join(map(str, [template.label, model, *organs, *(element.value for element in common)]))
        dataset.SpecificCharacterSet, remarks = _character_set(names, remarks, text(source, "SpecificCharacterSet"))
        setattr(dataset, "StructureSetDescription" if kind == "rtstruct" else "ImageComments", remarks)
        dataset.save_as(stream, enforce_file_format=True)
    with atomic(path) as temporary:
        temporary.write_bytes(_stamped(stream.getvalue()))


def is_current_dicom(path: Path, origin: str) -> bool:
    """Whether ``path`` is a result of this ``origin``.

    Raises:
        VoxmixError: if it is not, and replacing it would lose something: it is not ours, it has been edited,
            or another model drew it.
    """
    if not path.exists():
        return False
    content = path.read_bytes() if path.is_file() else b""
    if (stamp := _STAMP.search(content)) is None:
        raise in_the_way(path, edited=False)
    if stamp[1] != origin.encode() and _stamped(content) != content:
        raise in_the_way(path, edited=True)
    if model_of(stamp[1].decode(errors="replace")) != model_of(origin):
        raise VoxmixError(
            f"{path}: holds the contours of another model, or of an earlier voxmix. "
            "Choose another folder, or pass --overwrite True."
        )
    return stamp[1] == origin.encode()


def _with_model(template: Template, origin: str | None) -> Template:
    """The version ends in the weights' hash. Name and version leave room for 15 more characters in DICOM's 64."""
    version = fitted(template.version or ("unknown" if template.model else __version__), 16)
    version += f"+{model_of(origin)[:8]}" if origin else ""
    model = fitted(template.model, 48 - len(version.encode())) or "voxmix"
    return template.model_copy(update={"model": model, "version": version})


def _character_set(names: str, remarks: str, of_scan: str) -> tuple[str, str]:
    """Latin-1 or the scan's own set where it will do, since some planning systems read no UTF-8.

    Returns:
        The set, and ``remarks`` as it can write them.
    """
    for choice in ("ISO_IR 100", of_scan):
        if (codec := python_encoding.get(choice)) and re.fullmatch(r"ISO_IR 1\d\d", choice):
            for wording in (remarks, remarks.replace("×", "x").replace("°", " deg")[:1024]):
                if (names + wording).encode(codec, "ignore").decode(codec) == names + wording:
                    return choice, wording
    return "ISO_IR 192", remarks


def _stamped(content: bytes) -> bytes:
    start, stop = next(_STAMP.finditer(content)).span(2)
    checksum = hashlib.sha256(content[:start] + _BLANK.encode() + content[stop:]).hexdigest()[:16]
    return content[:start] + checksum.encode() + content[stop:]


def _common(source: Dataset, doubtful: bool) -> Dataset:
    """The scan's patient and study, and a new series and instance."""
    dataset, now = Dataset(), datetime.now()
    for keyword in (*_ALWAYS_COPIED, *(name for name in _COPIED_IF_PRESENT if name in source)):
        setattr(dataset, keyword, str(source.get(keyword) or ""))
    dataset.SeriesInstanceUID, dataset.SOPInstanceUID = uid.generate_uid(None), uid.generate_uid(None)
    dataset.SeriesNumber, dataset.InstanceNumber = 900, 1
    dataset.SeriesDate = dataset.InstanceCreationDate = f"{now:%Y%m%d}"
    dataset.SeriesTime = dataset.InstanceCreationTime = f"{now:%H%M%S}"
    dataset.SeriesDescription = "voxmix automatic contours, unapproved" + ", WITH WARNINGS" * doubtful
    dataset.Manufacturer = dataset.ManufacturerModelName = "voxmix"
    return dataset
