"""vast.ai's API, as its documents and its own SDK describe it."""

import itertools
import json
import operator
import re
import time
from functools import partial
from urllib.parse import parse_qsl, urlsplit

from tests.rig.providers.cloud import STRANGERS, Cloud, Machine

KEY = "vast-key-0123456789"
MAX_ONSTART = 4048
THRESHOLDS = {"create": 4.5, "destroy": 3.0}
"""The least seconds between two requests, by its documents."""
OLD_DRIVER = "Error response from daemon: failed to create task: unsatisfied condition: cuda>=12.8"
_TESTS = {"in": lambda value, allowed: value in allowed, "gte": operator.ge, "lte": operator.le}
_TESTS |= {"eq": operator.eq, "neq": operator.ne, "gt": operator.gt, "lt": operator.lt}


def ask(number, gpu_name="RTX 4090", min_bid=0.2, **fields):
    row = {"id": number, "machine_id": number, "gpu_name": gpu_name, "min_bid": min_bid}
    row |= {"dph_base": 2 * min_bid, "dph_total": min_bid, "num_gpus": 1, "gpu_ram": 24564}
    row |= {"cpu_ram": 64000, "cpu_arch": "amd64", "disk_space": 500, "reliability": 0.99}
    row |= {"storage_cost": 0.144, "inet_up_cost": 0.003, "inet_down_cost": 0.002}
    row |= {"gpu_arch": "nvidia", "cuda_max_good": 13.0, "compute_cap": 890, "duration": 10**6}
    row |= {"inet_up": 800, "inet_down": 900}
    return row | {"verified": True, "external": False, "rentable": True, "rented": False, **fields}


class Vast(Cloud):
    """An ask can be rented by one customer at a time. A list has at most `page_size` machines."""

    def __init__(self, folder):
        super().__init__(folder)
        self.asks = [ask(number, min_bid=0.2 + number / 1000) for number in range(1, 41)]
        self.asks.append(ask(99, "H100 SXM", 1.3, gpu_ram=81559))
        self.asks += [  # The cheapest machines are cheap for a reason.
            ask(101, "GTX 1080 Ti", 0.03, compute_cap=610, cuda_max_good=12.2, gpu_ram=11264),
            ask(102, min_bid=0.1, cuda_max_good=12.2),
            ask(103, min_bid=0.1, inet_up=5),
            ask(104, min_bid=0.1, inet_down=5),
            ask(105, min_bid=0.1, duration=1800),
            ask(106, "RX 7900 XTX", 0.1, gpu_arch="amd"),
            ask(107, min_bid=0.19, inet_up_cost=0.5, inet_down_cost=0.5),
        ]
        self.page_size, self.creates = 25, []
        self.thresholds, self._asked_at, self.too_frequent = {}, {}, 0
        """Give it THRESHOLDS, or a share of those, to have it enforce them."""
        self.account = 7
        self.script_env = None
        """If set, a machine runs its whole script, with these variables."""
        self.variables = {"VAST_URL": self.url, "VAST_API_KEY": KEY}
        self.pool = {"provider": "vast"}
        self._ids, self._tenants = itertools.count(1000), {}
        for label in STRANGERS:
            self.add(Machine(str(next(self._ids)), label))

    def boot(self, machine):
        if self.script_env is None:
            super().boot(machine)
        else:
            own = {"CONTAINER_ID": machine.id, "CONTAINER_API_KEY": f"only-{machine.id}"}
            self.run(machine, ["sh", "-c", machine.script], self.script_env(machine) | own)

    def refusal(self, status):
        if status == 429:
            return status, b"API requests too frequent"
        return _json(
            {"success": False, "error": "auth_error" if status == 401 else "server"}, status
        )

    def route(self, request, body):
        url, key = urlsplit(request.path), request.headers.get("Authorization")
        number = "".join(re.findall(r"/(\d+)/$", url.path))
        if url.path.startswith("/logs/"):
            return "logs", lambda fault: (
                200,
                f"apt-get: no route\n{self.machines[number].script}".encode(),
            )
        if key != f"Bearer {KEY}" and (request.command, key) != ("DELETE", f"Bearer only-{number}"):
            return "refused", lambda fault: self.refusal(401)
        routes = {
            "GET /api/v0/gpu_names/unique/": ("offers", self._names),
            "POST /api/v0/bundles/": ("offers", partial(self._search, body)),
            f"PUT /api/v0/asks/{number}/": ("create", partial(self._create, number, body)),
            "GET /api/v1/instances/": ("list", partial(self._list, dict(parse_qsl(url.query)))),
            f"DELETE /api/v0/instances/{number}/": ("destroy", partial(self._destroy, number)),
            "DELETE /api/v0/instances/": ("destroy", partial(self._destroy_all, body)),
            "GET /api/v0/users/current/": ("account", lambda fault: _json({"id": self.account})),
            f"PUT /api/v0/instances/request_logs/{number}/": (
                "logs",
                lambda fault: _json({"success": True, "result_url": f"{self.url}/logs/{number}/"}),
            ),
        }
        unknown = "unknown", lambda fault: (404, b"")
        operation, work = routes.get(f"{request.command} {url.path}", unknown)
        return operation, partial(self._if_not_too_frequent, operation, work)

    def _if_not_too_frequent(self, operation, work, fault):
        threshold = self.thresholds.get(operation, 0)
        if time.monotonic() - self._asked_at.get(operation, 0) < threshold:
            self.too_frequent += 1
            return _json(
                {"detail": f"API requests too frequent endpoint threshold={threshold}"}, 429
            )
        self._asked_at[operation] = time.monotonic()
        return work(fault)

    def _free_asks(self):
        taken = {number for number, tenant in self._tenants.items() if tenant.ended_at is None}
        return [row for row in self.asks if row["id"] not in taken]

    def _names(self, fault):
        return _json({"success": True, "gpu_names": sorted({row["gpu_name"] for row in self.asks})})

    def _search(self, body, fault):
        query, rows = json.loads(body), self._free_asks()
        for name, tests in query.items():
            for test, wanted in tests.items() if isinstance(tests, dict) else ():
                rows = [row for row in rows if _TESTS[test](row[name], _typed(wanted))]
        rows.sort(key=lambda row: row["dph_total"])
        return _json({"offers": rows[: query.get("limit") or 64]})

    def _create(self, number, body, fault):
        self.creates.append(request := json.loads(body))
        row = next((row for row in self._free_asks() if str(row["id"]) == number), None)
        if row is None:
            return _json(
                {"success": False, "error": "invalid_args", "msg": "error 404/3603: no_such_ask"},
                404,
            )
        if len(request["onstart"] or "") > MAX_ONSTART:
            return _json({"success": False, "error": "invalid_args", "msg": "onstart"}, 400)
        price = (request["price"] or row["dph_base"]) + row["storage_cost"] * request["disk"] / 720
        machine = Machine(str(next(self._ids)), request["label"], price, request["onstart"])
        self._tenants[row["id"]] = machine
        machine.traffic_prices = row["inet_up_cost"], row["inet_down_cost"]
        machine.ask = row
        self.add(machine, "does not start" if row["cuda_max_good"] < 12.8 else fault)
        return _json({"success": fault != "stopped", "new_contract": int(machine.id)})

    def _list(self, query, fault):
        rest = [each for each in self.listed if int(each.id) > int(query.get("after_token", 0))]
        page = rest[: min(int(query.get("limit", 25)), self.page_size)]
        rows = [
            {
                "id": int(each.id),
                "label": each.label or None,
                "actual_status": "exited"
                if each.is_stopped
                else "created"
                if each.has_failed
                else "running",
                "status_msg": OLD_DRIVER if each.has_failed else "success, running image/ssh",
                "intended_status": "running",
                "start_date": each.started_at,
                "extra_env": [],
            }
            for each in page
        ]
        token = page[-1].id if len(rest) > len(page) else None
        return _json({"success": True, "instances": rows, "next_token": token})

    def _destroy(self, number, fault):
        if number not in self.machines or self.machines[number].ended_at:
            return _json({"success": False, "error": "not_found", "msg": "Instance not found"}, 404)
        self.end(self.machines[number])
        return _json({"success": True})

    def _destroy_all(self, body, fault):
        """What it answers if one of them has gone is not documented, so this takes the awkward way."""
        numbers = [str(each) for each in json.loads(body)["instance_ids"]]
        if any(self.machines[number].ended_at for number in numbers):
            return _json({"success": False, "error": "not_found"}, 404)
        return [self._destroy(number, fault) for number in numbers][-1]


def _json(value, status=200):
    return status, json.dumps(value).encode()


def _typed(value):
    """The SDK sends numbers as text."""
    return float(value) if isinstance(value, str) and re.fullmatch(r"[\d.]+", value) else value
