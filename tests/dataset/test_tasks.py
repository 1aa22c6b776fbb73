import pytest

from voxmix.dataset.description import own_values
from voxmix.dataset.tasks import TASKS, read_task, task_regions
from voxmix.errors import VoxmixError

BRAIN = "Task01_BrainTumour"


def test_every_task_is_read_from_its_name_and_the_decathlons_from_their_numbers():
    assert [read_task(name) for name in TASKS] == list(TASKS)
    assert [read_task(number)[:6] for number in range(1, 11)] == [f"Task{number:02}" for number in range(1, 11)]


@pytest.mark.parametrize(
    ("given", "task"),
    [
        *((word, "Task04_Hippocampus") for word in ("task4", "Task04", "04", " HIPPOCAMPUS ", "4-hippocampus")),
        ("brain tumor", BRAIN),
        ("task10", "Task10_Colon"),
        ("hepatic_vessel", "Task08_HepaticVessel"),
        ("btcv", "BTCV"),
    ],
)
def test_a_task_has_many_spellings(given, task):
    assert read_task(given) == task


@pytest.mark.parametrize("given", ["", "task", 0, 11, "Task04_Liver", "kidney", None, True])
def test_an_unknown_task_is_refused_with_the_choices(given):
    with pytest.raises(ValueError, match=r"one of BTCV, Task01_BrainTumour, .*Task10_Colon"):
        read_task(given)


@pytest.mark.parametrize(
    ("names", "core", "enhancing", "own"),
    [
        (("label_1", "label_2", "label_3"), [2, 3], [2], [1, 3, 2]),
        (("edema", "non-enhancing tumor", "enhancing tumour"), [2, 3], [3], [1, 2, 3]),
        (("NCR", "ED", "ET"), [1, 3], [3], [2, 1, 3]),
        (("Gd-enhancing tumor", "necrosis", "peritumoral oedema"), [1, 2], [1], [3, 2, 1]),
    ],
)
def test_the_labels_names_decide_the_regions(names, core, enhancing, own):
    regions = task_regions(BRAIN, dict(enumerate(names, start=1)))
    assert list(regions.items()) == [
        ("whole tumour", [1, 2, 3]),
        ("tumour core", core),
        ("enhancing tumour", enhancing),
    ]
    assert own_values(regions) == own


@pytest.mark.parametrize("task", [None, "BTCV", "Task04_Hippocampus"])
def test_other_tasks_have_no_regions(task):
    assert task_regions(task, {1: "a", 2: "b", 3: "c"}) == {}


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({1: "NCR", 2: "ED", 4: "ET"}, r"needs the label values 1, 2 and 3.*4 \(ET\)"),
        ({1: "necrosis", 2: "edema", 3: "other"}, "do not tell"),
        ({1: "edema", 2: "more edema", 3: "ET"}, "do not tell"),
    ],
)
def test_labels_that_do_not_make_the_regions_are_refused(labels, message):
    with pytest.raises(VoxmixError, match=message):
        task_regions(BRAIN, labels)
