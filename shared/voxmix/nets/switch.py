"""Reading an argument that is on or off."""

from ..errors import VoxmixError


def as_switch(name: str, value: bool | str) -> bool:
    """MONAI's command line hands "false" over as text, which Python would take for true."""
    if str(value).lower() not in ("true", "false"):
        raise VoxmixError(f"{name} is '{value}'. Write True or False.")
    return str(value).lower() == "true"
