"""Segments a DICOM series with the Deploy SDK's own operators: deploy.py BUNDLE SERIES RESULT.npz"""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import stubs

stubs.install()

from monai.deploy import operators  # noqa: E402
from monai.deploy.core import Image, IOType  # noqa: E402

bundle, series, result = map(Path, sys.argv[1:])
studies = operators.DICOMDataLoaderOperator(None).load_data_to_studies(series)
selected = operators.DICOMSeriesSelectorOperator(None).filter(None, studies)
image = operators.DICOMSeriesToVolumeOperator(None).convert_to_image(selected)
operator = operators.MonaiBundleInferenceOperator(
    None,
    app_context=SimpleNamespace(models=None),
    input_mapping=[operators.IOMapping("image", Image, IOType.IN_MEMORY)],
    output_mapping=[operators.IOMapping("pred", Image, IOType.IN_MEMORY)],
    bundle_path=bundle,
)
emitted = []
operator.compute(
    SimpleNamespace(receive=lambda name: image), SimpleNamespace(emit=lambda value, name: emitted.append(value)), None
)
np.savez(
    result,
    mask=emitted[0].asnumpy().T,
    affine=image.metadata()["nifti_affine_transform"],
    located=operator._inferer.search.locator is not None,
    package=sys.modules["voxmix"].__file__,
)
