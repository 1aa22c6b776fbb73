"""Pack every shipped bundle as a release asset, named as ``monai.bundle download --source github`` expects."""

import argparse
from pathlib import Path

from voxmix.bundle.catalog import shipped
from voxmix.bundle.pack import pack
from voxmix.util.files import read_json

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", nargs="?", type=Path, default=Path("dist", "bundles"), help="default: dist/bundles")
    out = parser.parse_args().out
    for name, folder in shipped().items():
        archive = out / f"{name}_v{read_json(folder / 'configs' / 'metadata.json')['version']}.zip"
        print(f"{pack(folder, archive, name=name, overwrite=True)}  {archive}")
