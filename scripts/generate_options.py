"""Writes the manual's page of submit options from their table. With --check, fails if it differs."""

import sys
from pathlib import Path

from gpuq_sdk.contract.options import TABLE, Group

PAGE = Path(__file__).resolve().parent.parent / "docs" / "reference" / "options.md"
INTRODUCTION = """<!-- Generated from sdk/gpuq_sdk/contract/options.py by `make generate`. Do not edit. -->

# Submit options

`gpuqctl submit` and `gpuqctl rerun` take these as flags. In a
[job file](../how-to/experiments.md#a-job-in-a-file), the key is the flag without its dashes. The
[SDK](api.md) and [HTTP](http.md) use the name in the second column.
"""
HEADER = "| Flag | Name | Meaning | Value over HTTP |\n|---|---|---|---|\n"


def generate() -> str:
    sections = {group: f"\n## {group.value}\n\n{HEADER}" for group in Group}
    for name, option in TABLE.items():
        flag = " or ".join(f"`{form}`" for form in option.usage.split("|") if form)
        cells = [flag, f"`{name}`", option.help, option.type.description]
        sections[option.group] += f"| {' | '.join(cells)} |\n"
    return INTRODUCTION + "".join(sections.values())


if __name__ == "__main__":
    if "--check" not in sys.argv:
        PAGE.write_text(generate())
    elif PAGE.read_text() != generate():
        sys.exit(f"{PAGE} is out of date; run `make generate`")
