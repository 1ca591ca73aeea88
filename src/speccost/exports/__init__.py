"""A recommendation in the formats that servers read."""

from collections.abc import Callable

from speccost.exports import costs, servers
from speccost.exports.context import Exported, Exporting

FORMATS: dict[str, Callable[[Exporting], Exported]] = {
    "serve.sh": servers.command,
    "vllm.json": servers.vllm,
    "sglang.json": servers.sglang,
    "trtllm.yaml": servers.trtllm,
    "metrale.toml": costs.metrale,
    "inference-lab.csv": costs.inference_lab,
    "measure.yaml": costs.measuring_config,
}


def export_all(source: Exporting) -> dict[str, str | None]:
    """Returns each file's text, or None for one that is not written. Their README says how to use each."""
    exported = {name: export(source) for name, export in FORMATS.items()}
    sections = [
        f"## {name}{'' if each.text else ' (not written)'}\n\n{each.advice}\n"
        for name, each in exported.items()
    ]
    readme = "\n".join([f"# Exports\n\n{source.summary}\n\n{source.origin}\n", *sections])
    return {name: each.text for name, each in exported.items()} | {"README.md": readme}
