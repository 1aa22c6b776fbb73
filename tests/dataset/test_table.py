import csv
import io
import random

import pytest

from voxmix.dataset.description import read_case_table
from voxmix.errors import VoxmixError


@pytest.mark.parametrize("seed", range(60))
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, seed):
    choose = random.Random(seed).choice
    expected = {
        f"case_{i}": {"patient": choose(["007", "Müller, K", "p;2"]), "site": choose(["A", ""]), "Age": "61"}
        for i in range(4)
    }
    order = choose([[0, 1, 2, 3], [3, 2, 0, 1]])
    text = io.StringIO()
    writer = csv.writer(
        text,
        delimiter=choose(",;\t"),
        lineterminator=choose(["\n", "\r\n"]),
        quoting=choose([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
    )
    writer.writerows(choose([[], [["Cases of 2024"], []], [["Export", "", "", ""]], [["Case"]]]))
    header = [choose(["case", "Case ID", " CASE "]), choose(["patient", "Patient_ID"]), choose(["site", "Site"]), "Age"]
    writer.writerow([header[i] for i in order])
    for name, cells in expected.items():
        row = [choose([name, name.upper(), f"{name}.nii.gz"]), *cells.values()]
        writer.writerows([[row[i] for i in order], *choose([[], [[]], [[""] * 4]])])
    (tmp_path / "cases.csv").write_text(text.getvalue(), encoding=choose(["utf-8", "utf-8-sig"]), newline="")
    assert read_case_table(tmp_path / "cases.csv") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"name,patient\na,1\n", "no header with a 'case' column"),
        (b"case,patient\n\n", "a header but no rows"),
        (b"case,patient\na,1\na,2\n", "line 3: 'a' has an earlier row"),
        (b"case,patient\na,Smith, J\n", "line 2: more cells"),
        (b"case,patient,Patient ID\na,1,2\n", "more than one column means patient"),
        (b'case,patient\na,"1\nb,2\n', "quotation mark"),
        (b"case,patient\na,M\xfcller\n", "Save it as UTF-8"),
    ],
)
def test_an_ambiguous_table_names_the_cause(tmp_path, content, message):
    (tmp_path / "cases.csv").write_bytes(content)
    with pytest.raises(VoxmixError, match=message):
        read_case_table(tmp_path / "cases.csv")
