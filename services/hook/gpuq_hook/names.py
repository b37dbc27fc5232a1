"""The names that the hook and the worker share. All but the last are in the attempt's folder."""

ORDERS = "hook-orders.json"
SAVE_REQUEST = "save-request"
"""While this file exists, the job is to save and then to wait, since it is about to be stopped."""
WRITABLE = "hook"
EVENTS = f"{WRITABLE}/events"
OWN_SAVES = ".gpuq-saves"
"""The folder in the job's own that holds the saves that gpuq has asked for."""
