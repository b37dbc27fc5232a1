"""The manual names what the code has, and nothing else."""

import dataclasses
import re
from pathlib import Path

import click
import pytest

from gpuq_cli.main import gpuqctl
from gpuq_coordinator.api import fleet, jobs
from gpuq_coordinator.main import command as coordinator
from gpuq_coordinator.web import routes, submits
from gpuq_sdk import Client
from gpuq_sdk.contract.options import SweepOptions
from gpuq_sdk.models import fleet as fleet_models
from gpuq_sdk.models import jobs as models
from gpuq_sdk.models import pools as pool_models
from gpuq_sdk.models import results as result_models
from gpuq_sdk.v1.job_pb2 import Reason
from gpuq_worker.main import command as worker

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
FLAG = r"(?<![\w-])--[a-z][a-z-]*"


def section(page, heading=""):
    text = (ROOT / "docs/reference" / page).read_text()
    return text.split(f"\n## {heading}\n")[1].split("\n## ")[0] if heading else text


def column(text, index):
    """The words in backticks, in one column of a section's tables."""
    rows = [line.split("|")[1:] for line in text.splitlines() if line.startswith("| ")]
    return [word for row in rows for word in re.findall(r"`([^`]+)`", row[index])]


def flags(command):
    shown = (each for each in command.params if not getattr(each, "hidden", False))
    return {
        name
        for each in shown
        for name in (*each.opts, *each.secondary_opts)
        if name.startswith("--")
    } - {"--version"}


def commands(group=gpuqctl, prefix=""):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        if isinstance(command, click.Group):
            yield from commands(command, f"{name} ")
        else:
            yield prefix + name, command


def test_the_command_line_reference_has_every_command_and_flag():
    text, known = section("command-line.md"), dict(commands())
    assert all(re.search(f"`{name}[ `]", text) for name in known)
    options = {*re.findall(FLAG, " ".join(column(section("options.md"), 0)))}
    every_flag = {flag for each in known.values() for flag in flags(each)}
    assert {*re.findall(FLAG, text), *options} == every_flag
    for name, elsewhere in (("submit", options), ("up", ())):
        listed = re.findall(FLAG, " ".join(column(section("command-line.md", name), 0)))
        assert {*listed, *elsewhere, "--json", "--quiet"} == flags(known[name])


@pytest.mark.parametrize(
    ("name", "command"), [("gpuq-worker", worker), ("gpuq-coordinator", coordinator)]
)
def test_the_settings_page_has_every_flag_with_its_default(name, command):
    text = section("settings.md", name)
    assert {*column(text, 0)} == flags(command)
    for each in command.params:
        if isinstance(each.default, str) and each.default not in ("", "0"):
            row = next(line for line in text.splitlines() if f"`{each.opts[0]}`" in line)
            assert column(row, 1) == [each.default]


def test_the_api_page_has_every_method_and_rpc():
    methods = {name for name in dir(Client) if not name.startswith("_")}
    assert {*column(section("api.md", "Python"), 0)} == methods
    named = {word for word in column(section("api.md", "Other languages"), 1) if word.isalpha()}
    assert named == {*jobs.ROUTES, *fleet.ROUTES}


def test_the_http_page_has_every_route_parameter_and_option():
    rows = section("http.md", "Routes").splitlines()
    listed = {(name, *sorted(column(row, 1))) for row in rows for name in column(row, 0)}
    assert listed == {(f"{r.method} {r.path}", *sorted(r.parameters)) for r in routes.ROUTES}
    options = {*column(section("http.md", "The body of a submit"), 0)}
    options.update(column(section("options.md"), 1))
    assert options == {*submits.OPTIONS} >= SweepOptions.__optional_keys__


def test_every_reason_and_json_field_is_listed():
    reasons = {name.removeprefix("REASON_") for name in Reason.keys()[1:]}
    assert {*column(section("scheduling.md", "Reasons"), 0)} == reasons
    kinds = (models.Job, models.Export, models.Attempt, models.Resume, models.Snapshot)
    kinds += (fleet_models.Worker, fleet_models.Gpu)
    kinds += (pool_models.Node, pool_models.Pool, pool_models.Machine, pool_models.Offer)
    kinds += (fleet_models.Receiver, result_models.Series, result_models.Usage)
    fields = [
        each.name
        for kind in kinds
        for each in dataclasses.fields(kind)
        if each.metadata.get("json", True)
    ]
    assert column(section("command-line.md", "JSON"), 1) == fields


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere_and_its_commands_exist(page):
    text, known = page.read_text().replace("\\\n", " "), dict(commands())
    for path, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if heading else [""]
        assert heading in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
    for line in re.findall(r"(?:^[$ ]*|`)gpuqctl ([a-z][^`#\n]*)", text, re.M):
        name = max((name for name in known if f"{line} ".startswith(f"{name} ")), key=len)
        own = re.sub(r"'.*?'|=\S+", "", line.partition(" -- ")[0])
        assert {*re.findall(FLAG, own)} <= flags(known[name]), line
    for target in re.findall(r"(?:^|`)make ([a-z-]+)", text, re.M):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()


def test_the_architecture_page_names_only_files_that_exist():
    text = (ROOT / "docs/explanation/architecture.md").read_text()
    files = [str(file) for top in ("sdk", "services") for file in (ROOT / top).rglob("*.py")]
    for name in re.findall(r"`([\w/]+\.py)`", text):
        assert any(file.endswith(f"/{name}") for file in files), name
