"""The parts of a job's log."""

import codecs
import json
from dataclasses import dataclass

from gpuq_sdk.models.jobs import Attempt, Outcome
from gpuq_sdk.models.wire import to_json
from gpuq_sdk.v1.job_service_pb2 import ReadLogResponse


@dataclass(frozen=True)
class LogPart:
    """Some of a job's output, or the start or the end of one of its attempts."""

    attempt: int
    data: bytes = b""
    began: Attempt | None = None
    ended: Attempt | None = None

    def mark(self, rank: int = 0) -> str:
        """The start or the end of the attempt in words, or "" if this part is output."""
        if self.began:
            return f"attempt {self.attempt} began on {self.began.members[rank].worker}"
        if not self.ended:
            return ""
        gap = "; its last lines may be missing" if self.ended.outcome is Outcome.LOST else ""
        return f"attempt {self.attempt} ended: {self.ended.ending}{gap}"

    @classmethod
    def of(cls, part: ReadLogResponse) -> "LogPart":
        began = Attempt.of(part.began) if part.HasField("began") else None
        ended = Attempt.of(part.ended) if part.HasField("ended") else None
        return cls(part.attempt, part.data, began, ended)


class LogLines:
    """A log as lines of JSON. A character that is split between two parts stays whole."""

    def __init__(self, job_id: int) -> None:
        self._job_id = job_id
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def encode(self, part: LogPart) -> str:
        text = self._decoder.decode(part.data, final=part.ended is not None)
        marks = {"began": to_json(part.began), "ended": to_json(part.ended)}
        line = {"attempt": part.attempt, "text": text, **marks, "job": self._job_id}
        return json.dumps(line) + "\n"
