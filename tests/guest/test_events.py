"""The ledger follows real changes of hardware, on the kernel's events alone."""

import pytest

from tests.support.guest_machine import NICS, NVME

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


def test_a_nics_vfs_come_and_go(hypervisor):
    if not hypervisor.machine.has_igb:
        pytest.skip("this QEMU has no igb NIC, and no backport could be fetched")
    for number in (2, 4, 0):
        hypervisor.set_vfs(NICS[0], number)
        hypervisor.wait_for_total(f"pf-{NICS[0]}", "SRIOV_NET_VF", number)


def test_a_drives_vfs_come_and_go(hypervisor):
    for number in (3, 0):
        hypervisor.set_vfs(NVME, number)
        hypervisor.wait_for_total(f"pci-{NVME}", "CUSTOM_NVME_VF", number)


def test_a_cpu_goes_offline_and_returns(hypervisor):
    for online, total in ((0, 1), (1, 2)):
        hypervisor.machine.run(f"echo {online} > /sys/devices/system/cpu/cpu3/online")
        hypervisor.wait_for_total("numa1", "PCPU", total)
    assert hypervisor.total("numa0", "VCPU") == 2
