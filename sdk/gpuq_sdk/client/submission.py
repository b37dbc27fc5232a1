"""Gathers a submit on the user's machine: the request, and the files that go with it.

Everything is read and checked here, before the request is sent, so a wrong file makes no job.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuq_sdk.contract import request as requests
from gpuq_sdk.contract.limits import MAX_SPEC, SET_BY_GPUQ, WORKDIR, looks_secret
from gpuq_sdk.contract.options import PathLike
from gpuq_sdk.contract.units import format_size
from gpuq_sdk.errors import InvalidArgumentError, LimitError
from gpuq_sdk.project import documents
from gpuq_sdk.project.formats import Format
from gpuq_sdk.v1.job_pb2 import Job, JobSpec
from gpuq_sdk.v1.job_service_pb2 import RerunJobRequest, SubmitJobRequest

if TYPE_CHECKING:
    from gpuq_sdk.client.upload import Input

Note = Callable[[str], None]


@dataclass
class Submission:
    """A request, with the folders and files to upload once it has been accepted."""

    request: SubmitJobRequest
    uploads: dict[str, "Input"] = field(default_factory=dict)
    """What to upload, by the input's name."""


def gather(
    command: Sequence[str], scripts: Sequence[PathLike], given: Mapping[str, Any], note: Note
) -> Submission:
    if isinstance(scripts, str | os.PathLike):
        raise InvalidArgumentError('scripts is a list, like ["train.py"]')
    options = {name: value for name, value in given.items() if value is not None}
    options["env"], options["secrets"] = _variables(options, note)
    submission = Submission(requests.build(command, options))
    spec = submission.request.spec
    root = _add_workdir(submission, options, note)
    _add_inputs(submission, options, note)
    _add_scripts(submission.request, scripts, root, note)
    if "requirements" in options:
        _add_requirements(
            spec, Path(options["requirements"]), submission.uploads.get(WORKDIR), note
        )
    return submission


def rerun(
    job: Job, changes: SubmitJobRequest, options: Mapping[str, Any], note: Note
) -> RerunJobRequest:
    """A new workdir brings its own copy of the job's script, but not of its requirements."""
    if changes.spec.workdir and job.spec.HasField("script"):
        path = Path(options["workdir"]).expanduser() / job.spec.script.name
        if path.is_file():
            changes.scripts.add(name=job.spec.script.name, content=_read_script(path))
    if changes.spec.workdir and job.spec.requirements and not options.get("requirements"):
        note(
            f"it keeps job {job.id}'s requirements as they were; to read them again, add "
            "--requirements FILE"
        )
    return requests.rerun(job.id, changes, options)


def _variables(options: Mapping[str, Any], note: Note) -> tuple[Any, dict[str, str | None]]:
    """The job's plain variables and its secrets. `env` overrides the env file."""
    from_file = {}
    if "env_file" in options:
        from gpuq_sdk.project import env_file

        path = Path(options["env_file"])
        from_file = env_file.parse(documents.read_text(path, "env file"), path, os.environ)
    named = options.get("secrets", {})
    if not isinstance(named, Mapping):
        named = dict.fromkeys([named] if isinstance(named, str) else named)
    secrets: dict[str, str | None] = {}
    for name, value in named.items():
        in_file = from_file.pop(name, None)
        # With None, the coordinator takes the user's stored secret.
        found = (value, in_file, os.environ.get(name))
        secrets[name] = next((each for each in found if each is not None), None)
    for name in list(from_file):
        if SET_BY_GPUQ.fullmatch(name):
            note(f"{name} in {path} is left out, since gpuq sets it")
            del from_file[name]
        elif holder := next((k for k, v in secrets.items() if v and v in from_file[name]), None):
            note(f"{name} in {path} holds the value of {holder}, so it is a secret too")
            secrets[name] = from_file.pop(name)
        elif looks_secret(name):
            note(f"{name} in {path} will show in the job's status; to hide it, add --secret {name}")
    env = options.get("env", {})
    return ({**from_file, **env} if from_file else env), secrets


def _add_workdir(submission: Submission, options: Mapping[str, Any], note: Note) -> Path | None:
    if "workdir" not in options:
        return None
    from gpuq_sdk.client import upload
    from gpuq_sdk.project import git, hints
    from gpuq_sdk.project.workdir import Workdir

    root = _existing("the workdir", options["workdir"])
    spec = submission.request.spec
    if not root.is_dir():
        raise InvalidArgumentError(f"--workdir {options['workdir']} is a file; give its folder")
    workdir = Workdir(root, note)
    inside = _relative(Path(options["env_file"]), root) if "env_file" in options else ""
    for path in workdir.env_files:
        if path != os.fsencode(inside):
            note(
                f"{os.fsdecode(path)} is left out of the workdir, since it may hold keys; give it to "
                "--env-file, or send it with a ! line in .gpuqignore"
            )
    # The env file holds the secrets in the clear, and the job gets its variables anyway.
    if inside and options["secrets"] and workdir.tree.nodes.pop(os.fsencode(inside), None):
        note(f"{inside} is left out of the workdir, since it may hold the secrets")
    submission.uploads[WORKDIR] = upload.of_workdir(root, workdir.tree, note)
    for hint in hints.about_workdir(root, workdir):
        note(hint)
    for hint in hints.about_arguments(spec.command, root, workdir):
        note(hint)
    spec.workdir = True
    spec.git_commit = spec.git_commit or git.commit_of(root)
    spec.git_describe = git.describe(root)
    return root


def _add_inputs(submission: Submission, options: Mapping[str, Any], note: Note) -> None:
    if not isinstance(options.get("inputs", {}), Mapping):
        raise InvalidArgumentError("inputs is a mapping from names to values")
    sources = list(options.get("inputs", {}).items())
    if "dataset" in options:
        sources.append(("dataset", options["dataset"]))
    for name, source in sources:
        if requests.add_input(submission.request.spec, name, source):
            from gpuq_sdk.client import upload

            path = _existing(f"the input {name}", source)
            submission.uploads[name] = upload.scan(name, path, note)


def _add_scripts(
    request: SubmitJobRequest, scripts: Sequence[PathLike], root: Path | None, note: Note
) -> None:
    ordered = sorted(map(Path, scripts), key=requests.natural_order)
    for path in ordered:
        content = _read_script(path)
        if path.suffix in (".yaml", ".yml") and not content.startswith(b"#!"):
            raise InvalidArgumentError(
                f"{path} is no script; if it is a job file, give it to --file"
            )
        # A script inside the workdir keeps its path, so that it finds the files beside it.
        name = _relative(path, root) or path.name
        request.scripts.add(name=os.fsencode(name).decode(errors="replace"), content=content)
        if root is None and path.suffix == ".py":
            from gpuq_sdk.project import hints

            for hint in hints.about_lone_script(path, content):
                note(hint)
    names = [path.name for path in ordered]
    if names != [Path(script).name for script in scripts]:
        more = ", ..." if len(names) > 9 else ""
        note(f"scripts go in file-name order: {', '.join(names[:9])}{more}")


def _add_requirements(spec: JobSpec, file: Path, workdir: "Input | None", note: Note) -> None:
    from gpuq_sdk.project import requirements

    file = file.expanduser()
    root = Path(os.fsdecode(workdir.root)) if workdir else None
    relative = _relative(file, root)
    base = root if root and relative else file.parent

    def travels(path: str) -> bool:
        return workdir is not None and os.fsencode(path) in workdir.tree.nodes

    found = requirements.read(base, relative or file.name, spec.extras, travels=travels)
    for path, where in found.absolute_paths.items():
        _check_absolute(Path(path), where, root, note)
    if not found.needed:
        # The file needs no others, so its text is sent.
        spec.requirements = found.text.removesuffix("\n") + "\n"
        if found.format is not Format.LIST:
            spec.requirements_file = file.name
        return
    if workdir is None or not relative:
        raise InvalidArgumentError(
            f"{file} needs other files of its project, which would not travel; add a --workdir "
            f"that holds it, such as --workdir {file.parent}"
        )
    for path, where in {relative: "--requirements", **found.needed}.items():
        if path != "." and not travels(path):
            raise InvalidArgumentError(
                f"{where}: {path} is ignored in the workdir, and would not travel; add the line "
                f"!{path} to .gpuqignore"
            )
    spec.requirements_file = relative


def _check_absolute(path: Path, where: str, root: Path | None, note: Note) -> None:
    """`pip freeze` writes such paths, which mean nothing on another machine."""
    if not path.exists():
        raise InvalidArgumentError(
            f"{where}: there is no {path}. If `pip freeze` has written this line, give the output of "
            "`pip list --format=freeze` instead. If only the nodes have the path, write it with a "
            "${VARIABLE}"
        )
    if inside := _relative(path, root):
        raise InvalidArgumentError(
            f"{where}: the node has the workdir at another path than {root}; write ./{inside}"
        )
    note(f"{where}: {path} does not travel with the job, so each node must have it")


def _relative(file: Path, root: Path | None) -> str:
    """The file's path inside the workdir, or "" if it is not there."""
    whole = file.expanduser().absolute().parent.resolve() / file.name
    return whole.relative_to(root).as_posix() if root and whole.is_relative_to(root) else ""


def _existing(what: str, given: PathLike) -> Path:
    path = Path(given).expanduser()
    if not str(given) or not (path.is_file() or path.is_dir()):
        raise InvalidArgumentError(f"{what}: there is no file or folder {given}; check the path")
    return path.resolve()


def _read_script(path: Path) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(MAX_SPEC + 1)
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot read the script {path}: {error.strerror}; check the path, or put a command "
            "after --, like `gpuqctl submit -- python train.py`"
        ) from None
    if len(content) > MAX_SPEC:
        raise LimitError(
            f"the script {path} is over the limit of {format_size(MAX_SPEC)} for a job's spec; "
            "send it with --workdir and run it as a command"
        )
    return content
