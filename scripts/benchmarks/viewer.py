"""The viewer's size and speed on a whole pelvic CT with three sets, and the speed of a report on 500 cases.

    python scripts/benchmarks/viewer.py SHARED/data/pelvis_ct

It needs chromium, which runs without a GPU. Each slice is scrolled by a key, and counts once its frame is due.
``review.py`` measures what the viewer adds to a prediction.
"""

import shutil
import statistics
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import Browser, Page, sync_playwright

from voxmix.cli import main as command
from voxmix.image.io import write_volume
from voxmix.image.volume import Volume

SETS, CASES, ROUNDS = ("manual", "auto_dl", "auto_mbs"), 500, 3
#: The seconds that it takes to scroll up and down through the middle 30 slices.
SCROLL = """async (count) => {
  const start = performance.now();
  for (let slice = 0; slice < count; slice++) {
    document.dispatchEvent(new KeyboardEvent("keydown", { key: (slice + 15) % 60 < 30 ? "ArrowUp" : "ArrowDown" }));
    await new Promise(requestAnimationFrame);
  }
  return (performance.now() - start) / 1000;
}"""


def run(*words: object) -> float:
    """The CPU seconds of a voxmix command."""
    start = time.process_time()
    if command(list(map(str, words))):
        sys.exit(1)
    return time.process_time() - start


def write_cases(folder: Path) -> None:
    """Tiny synthetic scans with five organs, and masks that are shifted."""
    random, label = np.random.default_rng(0), np.zeros((24, 12, 12), np.uint8)
    label[2:22, 3:9, 3:9] = np.arange(1, 6).repeat(4)[:, None, None]
    for case in range(CASES):
        scan, mask = random.normal(label, 1).astype(np.float32), np.roll(label, random.integers(0, 3, 2), (1, 2))
        arrays: dict[str, np.ndarray] = {"data/images": scan, "data/labels": label, "masks": mask}
        for name, array in arrays.items():
            write_volume(folder / name / f"case{case}.nii", Volume(array, np.eye(4)))


def opened(browser: Browser, path: Path, size: tuple[int, int]) -> tuple[Page, float]:
    """A new tab, and the seconds until it has drawn the page and any case."""
    page = browser.new_page(viewport={"width": size[0], "height": size[1]})
    page.goto(path.as_uri())
    if path.name == "index.html":
        page.wait_for_function("() => document.body.dataset.case")
    return page, page.evaluate("() => new Promise(requestAnimationFrame).then(() => performance.now() / 1000)")


def main(pelvis: Path, folder: Path) -> None:
    with tarfile.open(pelvis / "dicom.tar.xz") as archive:
        archive.extractall(folder / "export", filter="data")
    writing = run("view", folder / "export", folder / "view", *(f"{name}={pelvis / name}.nii.gz" for name in SETS))
    write_cases(folder)
    run("score", folder / "masks", folder / "data", folder / "scores")
    size = sum(path.stat().st_size for path in (folder / "view").rglob("*") if path.is_file())
    print(f"\npelvis: {size / 1e6:.1f} MB, written in {writing:.1f} s of CPU time")

    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        session = browser.new_browser_cdp_session()

        def cpu() -> float:
            return sum(process["cpuTime"] for process in session.send("SystemInfo.getProcessInfo")["processInfo"])

        for screen in ((1280, 720), (1920, 1080)):
            rounds = []
            for _ in range(ROUNDS):
                page, seconds = opened(browser, folder / "view" / "index.html", screen)
                start, rate = cpu(), 120 / page.evaluate(SCROLL, 120)
                rounds.append((seconds, rate, 1000 * (cpu() - start) / 120))
                page.close()
            seconds, rate, each = map(statistics.median, zip(*rounds, strict=True))
            print(f"at {screen[0]} px: opens in {seconds:.2f} s; {rate:.0f} slices a second, {each:.0f} ms of CPU each")
        for name in ("report.html", "viewer/index.html"):
            seconds = statistics.median(opened(browser, folder / "scores" / name, screen)[1] for _ in range(ROUNDS))
            print(f"{name} of {CASES} cases: opens in {seconds:.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
