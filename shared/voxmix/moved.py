"""Keeps the module paths of earlier releases importable. Each gives the very module that does its job now."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "bundle.card": "store.card",
    "bundle.catalog": "store.catalog",
    "bundle.folder": "store.run_folder",
    "bundle.generate": "generate.bundles",
    "bundle.identity": "store.fingerprint",
    "bundle.lifecycle": "bundle.resumable",
    "bundle.live": "settings.source",
    "bundle.metadata": "store.metadata",
    "bundle.networks": "settings.networks",
    "bundle.pack": "store.pack",
    "bundle.pages": "generate.pages",
    "bundle.pretraining_template": "generate.pretraining_template",
    "bundle.published": "generate.paper_scores",
    "bundle.record": "store.record",
    "bundle.running": "bundle.launch",
    "bundle.starting": "bundle.initial_weights",
    "bundle.template": "generate.template",
    "bundle.trained": "store.writing",
    "bundle.values": "settings.parsing",
    "bundle.variants": "settings.variants",
    "infer.doubts": "infer.plausibility",
    "infer.stamps": "infer.up_to_date",
    "report.contours": "scoring.contours",
    "report.folders": "scoring.folders",
    "report.labels": "scoring.labels",
    "report.pairing": "scoring.pairing",
    "report.scores": "scoring.output",
    "report.tables": "data.table",
    "study.work": "study.train_and_test",
}


class _Finder:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, inside = name.partition(".")
        return ModuleSpec(name, self) if package == __package__ and inside in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        now = MOVED[module.__name__.partition(".")[2]]
        sys.modules[module.__name__] = importlib.import_module(f"{__package__}.{now}")


sys.meta_path.append(_Finder())
