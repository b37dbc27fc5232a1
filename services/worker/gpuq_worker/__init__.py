"""The worker. agent/ receives attempts, attempt/ carries each out, and keeper/ owns its processes.

An attempt uses prepare/ for its folder, runtime/ to run commands, and checkpoint/ to store saves.
node/ has what belongs to the machine.
"""

from gpuq_host import grpc_defaults

grpc_defaults.apply()
