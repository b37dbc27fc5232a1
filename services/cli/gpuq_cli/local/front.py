"""The settings of the nginx that stands in front of the embedded MinIO.

MinIO is no longer maintained, and has published bugs that let a request with unusual headers or query
fields write without the secret. So the front passes only what gpuq's own signed URLs look like, and of
the request's headers only Host, Content-Length and Range.
"""

import grp
import os
import pwd
import re
from string import Template

from gpuq_cli.local.cluster import LOOPBACK, SERVER_NAME, Config
from gpuq_sdk.snapshot.manifest import MAX_MANIFEST

_NAME = r"[\w-]([\w.-]|%40)*"
_QUERY = (
    "X-Amz-Algorithm=AWS4-HMAC-SHA256",
    r"X-Amz-Credential=[\w-]+%2F\d{8}%2Fus-east-1%2Fs3%2Faws4_request",
    r"X-Amz-Date=\d{8}T\d{6}Z",
    r"X-Amz-Expires=\d{1,6}",
    "X-Amz-SignedHeaders=host",
    "X-Amz-Signature=[0-9a-f]{64}",
)
# It is one process, since a master that was killed would leave its workers holding the port. Paths are
# relative to the front's folder. Errors below `crit` are not logged, since they quote signed URLs.
_SETTINGS = Template("""\
daemon off;
master_process off;
$user
pid pid;
error_log stderr crit;
events { worker_connections 8192; }
http {
    access_log off;
    server_tokens off;
    client_body_temp_path unused;
    proxy_temp_path unused;
    fastcgi_temp_path unused;
    scgi_temp_path unused;
    uwsgi_temp_path unused;
    upstream store {
        server $loopback:$minio_port max_fails=0;
        keepalive 64;
        keepalive_timeout 10s;
    }
    server {
        listen $listen ssl $both_families;
        ssl_certificate ../tls/public.crt;
        ssl_certificate_key ../tls/private.key;
        ssl_protocols TLSv1.2 TLSv1.3;
        large_client_header_buffers 2 4k;
        client_header_timeout 20s;
        client_max_body_size $max_body;
        client_body_buffer_size 256k;
        keepalive_requests 1000000;

        location / {
            if ($$request_method !~ "^(GET|HEAD|PUT)$$") { return 403; }
            if ($$request_uri !~ "$signed_url") { return 403; }
            if ($$http_transfer_encoding) { return 411; }
            proxy_pass https://store;
            proxy_http_version 1.1;
            proxy_pass_request_headers off;
            proxy_set_header Host $$http_host;
            proxy_set_header Range $$http_range;
            proxy_set_header Connection "";
            proxy_request_buffering off;
            proxy_buffering off;
            proxy_buffer_size 256k;
            proxy_buffers 4 256k;
            proxy_ssl_verify on;
            proxy_ssl_protocols TLSv1.2 TLSv1.3;
            proxy_ssl_trusted_certificate ../tls/ca.crt;
            proxy_ssl_name $server_name;
            error_page 502 504 = @store_is_away;
        }
        location @store_is_away { return 444; }
    }
}
""")


def settings(config: Config) -> str:
    path = f"/{re.escape(config.bucket)}/{_NAME}/v1(/{_NAME})+"
    # As root, nginx wants a user whose name and group exist, even if it starts no worker.
    root = f"user {pwd.getpwuid(0).pw_name} {grp.getgrgid(0).gr_name};"
    return _SETTINGS.substitute(
        user=root if os.geteuid() == 0 else "",
        loopback=LOOPBACK,
        minio_port=config.minio_port,
        listen=f"{config.listen_host}:{config.store_port}",
        both_families="ipv6only=off" if config.listen_host.startswith("[") else "",
        max_body=MAX_MANIFEST,
        signed_url=rf"^{path}\?{'&'.join(_QUERY)}$",
        server_name=SERVER_NAME,
    )
