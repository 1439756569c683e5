"""torch-quiver's interface on graphmill: change `import quiver` to
`from graphmill.interop import quiver`."""

from graphmill.base.errors import require

require("torch", "torch")

from graphmill.interop.quiver import pyg  # noqa: E402
from graphmill.interop.quiver.feature import Feature  # noqa: E402
from graphmill.interop.quiver.pyg import (  # noqa: E402
    GraphSageSampler,
    MixedGraphSageSampler,
    SampleJob,
)
from graphmill.interop.quiver.topology import CSRTopo  # noqa: E402

__all__ = ["CSRTopo", "Feature", "GraphSageSampler", "MixedGraphSageSampler", "SampleJob", "pyg"]
