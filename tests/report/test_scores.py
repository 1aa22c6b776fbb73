import csv
from html.parser import HTMLParser
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest

from voxmix.dataset.cases import Case
from voxmix.dataset.description import Description
from voxmix.errors import VoxmixError
from voxmix.image.io import write_volume
from voxmix.image.volume import Volume
from voxmix.metrics.case import score_case
from voxmix.scoring.extras import Extras
from voxmix.scoring.output import ONLY_SET, check_output_folder, report_sets
from voxmix.scoring.scored import CasePair, Scored


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data


def bar(shift=0):
    array = np.zeros((20, 8, 8), np.uint8)
    array[2 + shift : 10 + shift, 2:6, 2:6] = 1
    return Volume(array, np.eye(4))


def pair(mask, organs=("organ",), scan=()):
    return CasePair.of_case(mask, Case("", scan, mask), Description(dict(enumerate(organs, 1))), None)


def write_scores(out, scores, pairs, title="Scores", notes=()):
    report_sets(out, {ONLY_SET: Scored(scores, pairs, notes)}, 2, title, {}, Extras())


@pytest.fixture
def files(tmp_path):
    write_volume(tmp_path / "mask.nii", bar())
    return pair(tmp_path / "mask.nii")


def test_hostile_names_stay_text(tmp_path, files):
    case, organs = '=1+1"><script>x</script>', ['@SUM(1)" onload="x', "-$\\bad{$ <u>{{ 7*7 }}</u> 前立腺", " +1"]
    scores = score_case(case, Volume(bar().array * 0, np.eye(4)), bar(), dict(enumerate(organs, 1)))
    write_scores(tmp_path, scores, {case: pair(tmp_path / "mask.nii", organs)}, title="<iframe>", notes=["<embed>"])

    page = Page(tmp_path / "report.html")
    assert not {"script", "u", "iframe", "embed", "link"} & set(page.tags)
    assert not [name for name, _ in page.attributes if name.startswith("on")]
    (address,) = (urlsplit(value) for name, value in page.attributes if name == "href")
    assert (address.path, parse_qs(address.fragment)) == ("viewer/index.html", {"case": [case], "organ": organs[:1]})
    assert [value[:15] for name, value in page.attributes if name == "src"] == ["data:image/png;"]
    for text in (case, *organs, "<iframe>", "<embed>", "not a medical device", "Pooled HD95", "diagonal"):
        assert text in page.text
    for name in ("summary.csv", "cases.csv"):
        rows = list(csv.DictReader((tmp_path / name).read_text(encoding="utf-8").splitlines()))
        assert [row["organ"] for row in rows] == [f"'{organ}" for organ in organs]
    assert (rows[0]["case"], rows[0]["volume_error_percent"]) == (f"'{case}", "-100.0")


@pytest.mark.slow
def test_only_the_best_median_and_worst_case_need_their_files(tmp_path, files, capsys):
    scores = [row for shift in (3, 0, 4, 2, 1) for row in score_case(f"s{shift}", bar(shift), bar(), {1: "organ"})]
    gone = pair(tmp_path / "gone.nii")
    write_scores(tmp_path, scores, {"s0": files, "s1": gone, "s2": files, "s3": gone, "s4": files})
    text = Page(tmp_path / "report.html").text
    assert all(caption in text for caption in ("Best: s0", "Median: s2", "Worst: s4", "leaves out 2 cases"))
    assert "s3 is left out of the viewer" in capsys.readouterr().err


def test_an_unreadable_scan_costs_only_the_backdrop(tmp_path, files, capsys):
    sources = {"a": pair(tmp_path / "mask.nii", scan=(tmp_path / "gone.nii",))}
    write_scores(tmp_path, score_case("a", bar(), bar(), {1: "organ"}), sources)
    assert "gone.nii" in capsys.readouterr().err
    assert "is not shown" in Page(tmp_path / "report.html").text


def test_a_report_with_nothing_scored_can_be_written_twice(tmp_path, files):
    for _ in range(2):
        write_scores(tmp_path, score_case("a", bar(), bar(), {2: "organ"}), {"a": files})
    assert (tmp_path / "cases.csv").read_text().splitlines()[1].rstrip(",") == "a,2,organ,,,,,,,,,,absent"


def test_a_data_sets_table_is_never_overwritten(tmp_path):
    (tmp_path / "cases.csv").write_text("case,patient\na,1\n")
    with pytest.raises(VoxmixError, match="not a table of scores"):
        write_scores(tmp_path, [], {})
    assert (tmp_path / "cases.csv").read_text() == "case,patient\na,1\n"
    with pytest.raises(VoxmixError, match="is a file"):
        check_output_folder(tmp_path / "cases.csv" / "out")
    (tmp_path / "data" / "labelsTr").mkdir(parents=True)
    with pytest.raises(VoxmixError, match="is a data set"):
        check_output_folder(tmp_path / "data")
