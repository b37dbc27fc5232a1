"""How a call reaches a cluster: connections, retries, proxies and tunnels."""
