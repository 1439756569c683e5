"""torch-quiver's interface on graphmill: change `import quiver` to
`from graphmill.interop import quiver`."""

from graphmill.base.errors import require

require("torch", "torch")

from graphmill.interop.quiver import comm, feature, partition, pyg  # noqa: E402
from graphmill.interop.quiver.comm import (  # noqa: E402
    DistFeature,
    NcclComm,
    PartitionInfo,
    getNcclId,
)
from graphmill.interop.quiver.devices import init_p2p  # noqa: E402
from graphmill.interop.quiver.feature import Feature  # noqa: E402
from graphmill.interop.quiver.pyg import (  # noqa: E402
    GraphSageSampler,
    MixedGraphSageSampler,
    SampleJob,
)
from graphmill.interop.quiver.topology import CSRTopo  # noqa: E402

__all__ = [
    "CSRTopo",
    "DistFeature",
    "Feature",
    "GraphSageSampler",
    "MixedGraphSageSampler",
    "NcclComm",
    "PartitionInfo",
    "SampleJob",
    "comm",
    "feature",
    "getNcclId",
    "init_p2p",
    "partition",
    "pyg",
]
