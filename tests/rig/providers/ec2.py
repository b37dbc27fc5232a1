"""EC2 as moto plays it, behind a proxy that adds faults and starts each instance's worker."""

import base64
import json
import os
import re
import sys
from functools import partial
from urllib.parse import parse_qsl, urlencode

import boto3
import urllib3

from gpuq_coordinator.pools.providers.ec2 import (
    ADDRESS_PRICE,
    DISK_PRICE,
    IMAGE,
    TAG,
    TRAFFIC_PRICE,
)
from gpuq_host.supervision import Part
from tests.rig.providers.cloud import STRANGERS, Cloud, Machine
from tests.rig.rig import Processes, free_port, is_listening, until

REGION, KEY, SECRET = "us-east-1", "AKIASTANDIN000000000", "stand-in-secret"
_OPERATIONS = {
    "RunInstances": "create",
    "DescribeInstances": "list",
    "TerminateInstances": "destroy",
}
_CODES = {401: "AuthFailure", 429: "RequestLimitExceeded", 500: "InternalError"}


def error(code, status=400):
    inner = f"<Error><Code>{code}</Code><Message>no</Message></Error>"
    return status, f"<Response><Errors>{inner}</Errors><RequestID>1</RequestID></Response>".encode()


class Moto(Processes):
    """One server, which tests use in turn."""

    def __init__(self, folder):
        super().__init__(folder)
        port = free_port()
        (images := folder / "images.json").write_text(
            f"""[{{"ami_id": "ami-0abc0abc", "name": "{IMAGE.rstrip("*")} 20260101", "state":
            "available", "public": true, "owner_id": "137112412989", "owner_alias": "amazon",
            "image_location": "amazon/deep-learning", "sriov": "simple", "root_device_type": "ebs",
            "root_device_name": "/dev/sda1", "description": "", "image_type": "machine", "platform":
            null, "architecture": "x86_64", "virtualization_type": "hvm", "hypervisor": "xen"}}]"""
        )
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        self.start(Part("moto", command, {"MOTO_AMIS_PATH": str(images)}))
        self.url = f"http://127.0.0.1:{port}"
        until(lambda: is_listening(port), 120)

    def log(self, name):
        """A traceback of moto's is no fault of gpuq's. It answers 500 to a page token that is stale."""
        return super().log(name).replace("Traceback", "")


class Ec2(Cloud):
    """A list has at most `page_size` machines."""

    def __init__(self, folder, moto):
        super().__init__(folder)
        self._moto, self._http = moto.url, urllib3.PoolManager(retries=False)
        self._http.request("POST", f"{moto.url}/moto-api/reset")
        self.page_size, self.creates = 1000, []
        self.spot_price, self.quota = 0.1, 64
        self.variables = {
            "AWS_ENDPOINT_URL_EC2": self.url,
            "AWS_CONFIG_FILE": os.devnull,
            "GPUQ_EC2_ACCESS_KEY": KEY,
            "GPUQ_EC2_SECRET_KEY": SECRET,
        }
        self.pool = {"provider": "ec2", "options": {"region": REGION, "types": "g5.xlarge"}}
        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
        self.api = boto3.client("ec2", REGION, endpoint_url=moto.url, **keys)
        for label in STRANGERS:
            tags = [{"ResourceType": "instance", "Tags": [{"Key": TAG, "Value": label}]}]
            request = {"ImageId": "ami-0abc0abc", "TagSpecifications": tags if label else []}
            (instance,) = self.api.run_instances(MinCount=1, MaxCount=1, **request)["Instances"]
            self.add(Machine(instance["InstanceId"], label))

    def boot(self, machine):
        if machine.is_stopped:
            self.api.start_instances(InstanceIds=[machine.id])
        super().boot(machine)

    def stop(self, machine):
        self.api.stop_instances(InstanceIds=[machine.id])
        super().stop(machine)

    def end(self, machine):
        self.api.terminate_instances(InstanceIds=[machine.id])
        super().end(machine)

    def close(self):
        super().close()
        self.api.close()
        self._http.clear()

    def refusal(self, status):
        return error(_CODES[status], 503 if status == 429 else status)

    def route(self, request, body):
        form, signature = dict(parse_qsl(body.decode())), request.headers["Authorization"]
        if f"Credential={KEY}/" not in signature:
            return "refused", lambda fault: self.refusal(401)
        if "GetServiceQuota" in request.headers.get("X-Amz-Target", ""):
            return "quota", lambda fault: (
                200,
                json.dumps({"Quota": {"Value": self.quota}}).encode(),
            )
        operation = "dry run" if "DryRun" in form else _OPERATIONS.get(form["Action"], "offers")
        return operation, partial(self._forward, operation, form, signature)

    def _forward(self, operation, form, signature, fault):
        if operation == "list":
            form |= {"MaxResults": self.page_size, "Filter.3.Name": "instance-id"}
            form |= {f"Filter.3.Value.{i}": each.id for i, each in enumerate(self.listed, 1)}
        headers = {"Authorization": signature, "Content-Type": "application/x-www-form-urlencoded"}
        answer = self._http.request("POST", self._moto, body=urlencode(form), headers=headers)
        if answer.status == 200 and operation == "create":
            self.creates.append(form)
            machine_id = re.search(r"<instanceId>(.*?)<", answer.data.decode())[1]
            disk = int(form["BlockDeviceMapping.1.Ebs.VolumeSize"]) * DISK_PRICE / 720
            script = base64.b64decode(form["UserData"]).decode()
            label = form["TagSpecification.1.Tag.1.Value"]
            machine = Machine(machine_id, label, self.spot_price + disk + ADDRESS_PRICE, script)
            machine.traffic_prices = TRAFFIC_PRICE, 0
            self.add(machine, "stopped" if fault == "does not start" else fault)
        elif answer.status == 200 and operation == "destroy":
            self.end(self.machines[form["InstanceId.1"]])
        # moto's spot price is next to nothing, which would leave no bill to check.
        return answer.status, re.sub(
            rb"<spotPrice>[^<]*", b"<spotPrice>%f" % self.spot_price, answer.data
        )
