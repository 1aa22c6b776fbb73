"""What a label's name says of it."""

import re

_LESION = re.compile(
    r"\w*(tumou?r|lesion|l[äa]sion|metasta|cancer|carcino|nodul|lymph|cyst|zyst|necro|[eö]dem|infarct|h[ae]+morrh|gtv"
    r"|thromb|embol|aneurysm|abscess|polyp|plaque|malign|neoplas)\w*|\w+omas?|[cip]tv\w?|mets?|nodes?|mass(es)?|ln"
    r"|core|\w*enhanc\w*|bleed\w*|stroke|scar|foc(us|i)|target|ncr|net|ed|et|tc|wt|snfh"
)
_ANATOMY = (
    "adrenal anus aorta atrium bladder bone bowel brain brainstem breast bronchus bulb canal cava cerebellum chiasm "
    "clavicle clavicula cochlea colon cord duodenum esophagus eye femora femur gallbladder heart hip hippocampus "
    "humerus kidney larynx lens liver lung mandible myocardium nerve oesophagus pancreas parotid pharynx pituitary "
    "prostate rectum rib sacrum scapula sigmoid skull spinalcord spleen sternum stomach submandibular thyroid trachea "
    "uterus ventricle vertebra vertebrae vesicle femoral lv rv myo"
)
#: The other words that an organ's name may have.
_QUALIFIERS = (
    "l r lt rt left right upper middle lower superior inferior small large c t s gland glnd head lobe optic penile "
    "seminal spinal stem urinary vena"
)


def name_words(name: str) -> list[str]:
    """The words of a label's name, in lower case: ``FemurHead_L`` has three."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower())


def has_organ_name(name: str) -> bool:
    """Whether a name is that of a part of the anatomy, and says nothing else: ``liver``, but not ``liver_mets``."""
    anatomy, qualifiers = _ANATOMY.split(), _QUALIFIERS.split()
    words = [word for word in name_words(name) if word not in qualifiers and word.removesuffix("s") not in qualifiers]
    return bool(words) and all(word in anatomy or word.removesuffix("s") in anatomy for word in words)


def has_lesion_name(name: str) -> bool:
    return any(map(_LESION.fullmatch, name_words(name)))
