"""Writes TensorBoard event files without TensorBoard. The frameworks' tests use the real writer."""

import struct
import time

from gpuq_sdk.v1.event_file_pb2 import BoardEvent


def record(payload):
    return struct.pack("<Q4x", len(payload)) + payload + bytes(4)


def scalar(tag, value, step, at=None):
    summary = {"values": [{"tag": tag, "simple_value": value}]}
    return record(
        BoardEvent(wall_time=at or time.time(), step=step, summary=summary).SerializeToString()
    )
