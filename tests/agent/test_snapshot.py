import pytest

from moorage_agent.discovery.sysfs import Sysfs
from moorage_agent.snapshot import write_snapshot
from tests.agent.harness import hardware_gaps, scan
from tests.support.captures import unpack


@pytest.mark.parametrize(
    "cpuinfo",
    [
        "vendor_id : IBM/S390\nprocessor 0: version = FF, identification = 5EC2E7, machine = 2964",
        "vendor_id : IBM/S390\ncpu number : 0\nidentification  : 5EC2E7",
        "processor\t: 0\nFeatures\t: fp asimd\nSerial\t\t: 5EC2E7",
    ],
)
def test_a_serial_number_goes_and_the_processor_stays(host, tmp_path, cpuinfo):
    host.write("proc/cpuinfo", cpuinfo)
    write_snapshot(Sysfs(host.root), tmp_path / "host.tar.gz")
    capture = unpack(tmp_path / "host.tar.gz", tmp_path / "capture")
    assert "5EC2E7" not in (capture / "proc/cpuinfo").read_text()
    found = scan(capture)
    assert (found.tree, hardware_gaps(found)) == (scan(host).tree, set())
