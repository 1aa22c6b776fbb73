"""The thesis's mean Dice on clinic C, in percent (its Tables 1, 3, 5, 7, 9, 11, 13 and 15)."""

SCALES = ("A2", "A1", "A", "A2+B", "A1+B", "A+B", "B→A2", "B→A1", "B→A")

_DICE = {
    "transformer": "78.77 81.31 81.82 81.95 82.82 82.81 80.90 82.18 82.89",
    "conv": "77.90 80.51 81.73 82.68* 83.69* 83.95* 80.34 82.15 83.04",
    "pool_max": "80.05* 82.17* 82.38 81.66 82.46 82.17 79.76* 81.97 81.81*",
    "pool_avg": "78.10 80.26 80.92",
    "posenc_none": "79.16 81.21 81.98 82.15 82.62 82.64 81.11 82.32 82.57",
    "posenc_learned": "78.62 81.39 81.44 81.92 82.11 82.81 81.12 82.43 82.69",
    "posenc_sinusoid": "79.10 81.15 81.59 81.63 82.58 82.58 81.09 82.28 82.72",
    "transformer_s": "78.06 81.06 81.45 80.98 81.70 82.01 80.75 81.72 82.16",
    "conv_s": "77.69 80.28 81.31 82.44 83.53 83.51 80.27 82.36 83.07",
    "transformer_l": "79.52 81.11 81.75 82.31 83.41 83.42",
    "transformer_no_ln": "77.61 80.59 80.78 78.55 79.78 79.65",
}


def thesis_dice(variant: str) -> list[str]:
    """A variant's figure at each of ``SCALES``, blank where it was not run; nothing if it has no table."""
    figures = _DICE.get(variant, "").split()
    return figures and figures + [""] * (len(SCALES) - len(figures))
