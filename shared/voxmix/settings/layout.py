"""Writing a config as JSON that reads well: what fits on a line stays on it."""

import json
from typing import Any

_WIDTH = 120


def config_text(node: Any, indent: int = 0, taken: int = 0) -> str:
    """``taken`` is the length of the key before ``node``."""
    flat, pad = json.dumps(node), " " * (indent + 2)
    if indent and (indent + taken + len(flat) < _WIDTH or not isinstance(node, dict | list)):
        return flat
    keys = [f"{json.dumps(str(key))}: " for key in node] if isinstance(node, dict) else [""] * len(node)
    values = list(node.values() if isinstance(node, dict) else node)
    lines: list[str] = []
    # At the top and in a section, each id has its own line. A component's arguments share theirs.
    packs = indent > 2 or (indent and isinstance(node, dict) and "_target_" in node)
    for key, value in zip(keys, values, strict=True):
        entry = key + config_text(value, indent + 2, len(key))
        if (
            packs
            and lines
            and '"_target_"' not in entry
            and "{" not in lines[-1]
            and len(lines[-1] + entry) < _WIDTH - 2
        ):
            lines[-1] += f", {entry}"
        else:
            lines.append(pad + entry)
    return flat[0] + "\n" + ",\n".join(lines) + "\n" + " " * indent + flat[-1] + "\n" * (not indent)
