"""A user of MinIO whose keys, rights and room can be taken away and given back."""

import secrets
from contextlib import contextmanager, suppress

import urllib3
from minio import MinioAdmin
from minio.credentials import StaticProvider
from minio.error import MinioAdminException

from tests.rig.rig import until

USER = "coordinator"


class StoreUser:
    def __init__(self, servers):
        self._admin = MinioAdmin(
            endpoint=f"127.0.0.1:{servers.config.minio_port}",
            credentials=StaticProvider("gpuq", servers.cluster.secret("store")),
            region="us-east-1",
            http_client=servers.pool,
        )
        secret = secrets.token_hex(16)
        self.variables = {"GPUQ_STORE_ACCESS_KEY": USER, "GPUQ_STORE_SECRET_KEY": secret}
        self._call("user_add", USER, secret)
        self._call("policy_set", "readwrite", user=USER)

    @contextmanager
    def trouble(self, how):
        if how == "full":
            self._call("bucket_quota_set", "gpuq", 1)
            try:
                yield
            finally:  # Other tests may share the store.
                self._call("bucket_quota_clear", "gpuq")
        elif how == "read-only":
            self._call("policy_set", "readonly", user=USER)
            yield
            self._call("policy_set", "readwrite", user=USER)
        else:
            self._call("user_disable", USER)
            yield
            self._call("user_enable", USER)

    def _call(self, method, *arguments, **options):
        """It waits for a store that is still starting."""

        def is_done():
            with suppress(urllib3.exceptions.HTTPError, MinioAdminException):
                getattr(self._admin, method)(*arguments, **options)
                return True
            return False

        until(is_done, what=f"the store to take {method}")
