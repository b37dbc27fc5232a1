"""Words the verdict on a resume, alike for the log, the command line and the page."""

from collections.abc import Sequence

from gpuq_sdk.v1 import job_pb2 as pb

BAD_VERDICTS = (pb.RESUME_VERDICT_PARTIAL, pb.RESUME_VERDICT_STARTED_OVER)
_BEST_FIRST = (pb.RESUME_VERDICT_UNCHECKED, pb.RESUME_VERDICT_WHOLE, *BAD_VERDICTS)


def severity(resume: pb.Resume) -> int:
    """Of several verdicts on one attempt, the most severe holds."""
    return _BEST_FIRST.index(resume.verdict) if resume.verdict in _BEST_FIRST else -1


def describe(resume: pb.Resume) -> str:
    at = f" at step {resume.step:,}" if resume.HasField("step") else ""
    how = f" ({resume.how})" if resume.how else ""
    if resume.verdict == pb.RESUME_VERDICT_WHOLE:
        verb = "matches" if list(resume.matched) == ["optimizer"] else "match"
        return f"resumed{at}; {listed(resume.matched)} {verb}{how}"
    if resume.verdict == pb.RESUME_VERDICT_PARTIAL:
        return f"resumed{at}, but without its {listed(resume.missing)}{how}"
    if resume.verdict == pb.RESUME_VERDICT_STARTED_OVER:
        return f"started over{how}"
    return f"unchecked{at}{how}"


def listed(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(parts[:-1]), *parts[-1:])))
