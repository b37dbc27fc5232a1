"""The coordinator. A call enters through web/ or api/, leader/ runs it as a rule of rules/, and
etcd/ stores what that has changed.
"""

from gpuq_host import grpc_defaults

grpc_defaults.apply()
