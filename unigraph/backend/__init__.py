"""The plug-in contract, the registry, and everything of unigraph's that a backend may use."""

from unigraph.backend.arena import ArenaPool, ArenaRecording
from unigraph.backend.array import Array
from unigraph.backend.autograd import Autograd, Link, Tape
from unigraph.backend.bare import BareBackend
from unigraph.backend.contract import (
    Backend,
    Capabilities,
    GpuBackend,
    MemoryPool,
    Recorded,
    Recording,
    Replayer,
    Storage,
)
from unigraph.backend.diversion import Diverter
from unigraph.backend.fence import Fence
from unigraph.backend.guests import BackendGuest, Guest
from unigraph.backend.host import Host
from unigraph.backend.modules import ModuleOwners
from unigraph.backend.pressure import give_way
from unigraph.backend.registry import available_backends, backend_of
from unigraph.backend.selection import get_backend, named_backend, set_backend, use_backend
from unigraph.backend.semantics import (
    Audit,
    CallKind,
    Cell,
    Needs,
    Observer,
    PublicCall,
    Question,
    Semantics,
)
from unigraph.backend.stand_ins import StandIns
from unigraph.backend.stream import Stream
from unigraph.backend.wrappers import frozen
from unigraph.driver.context import current_device
from unigraph.driver.gpu import GpuDevice, callers_gpu, require_gpu
from unigraph.driver.graph import GpuGraph
from unigraph.driver.layout import Extent, Layout, dtype_name
from unigraph.driver.protocol import (
    CaptureStatus,
    Device,
    Graph,
    KernelCall,
    KernelSource,
    Launch,
    Move,
    Node,
    Topology,
)
from unigraph.location import calling_line, is_library_file
from unigraph.trees import Wrapping

__all__ = [
    "ArenaPool",
    "ArenaRecording",
    "Array",
    "Audit",
    "Autograd",
    "Backend",
    "BackendGuest",
    "BareBackend",
    "CallKind",
    "Capabilities",
    "CaptureStatus",
    "Cell",
    "Device",
    "Diverter",
    "Extent",
    "Fence",
    "GpuBackend",
    "GpuDevice",
    "GpuGraph",
    "Graph",
    "Guest",
    "Host",
    "KernelCall",
    "KernelSource",
    "Launch",
    "Layout",
    "Link",
    "MemoryPool",
    "ModuleOwners",
    "Move",
    "Needs",
    "Node",
    "Observer",
    "PublicCall",
    "Question",
    "Recorded",
    "Recording",
    "Replayer",
    "Semantics",
    "StandIns",
    "Storage",
    "Stream",
    "Tape",
    "Topology",
    "Wrapping",
    "available_backends",
    "backend_of",
    "callers_gpu",
    "calling_line",
    "current_device",
    "dtype_name",
    "frozen",
    "get_backend",
    "give_way",
    "is_library_file",
    "named_backend",
    "require_gpu",
    "set_backend",
    "use_backend",
]
