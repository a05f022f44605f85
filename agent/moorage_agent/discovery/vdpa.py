"""vDPA devices, through which a guest takes a VF without naming its PCI address."""

from collections.abc import Mapping

from moorage_agent.discovery.pci import Function
from moorage_agent.discovery.sysfs import Sysfs, numbered
from moorage_agent.gaps import Gaps

_DEVICES = "sys/bus/vdpa/devices"
_NODE = "vhost-vdpa-"


def read_vdpa_nodes(sysfs: Sysfs, functions: Mapping[str, Function], gaps: Gaps) -> dict[str, str]:
    """The VF behind each node in /dev. Subfunctions and simulators have none."""
    behind = {}
    with gaps.noting("pci"):
        for name in sysfs.names(_DEVICES) or ():
            path = f"{_DEVICES}/{name}"
            parent = (sysfs.link(path) or "").removesuffix(f"/{name}").rpartition("/")[2]
            if parent in functions and functions[parent].physical_function:
                for number in numbered(sysfs.names(path), _NODE):
                    behind[f"/dev/{_NODE}{number}"] = parent
    return behind
