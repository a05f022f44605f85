import re
from pathlib import Path

import pytest

from moorage_agent.settings import load_settings
from moorage_common.errors import ConfigError
from tests.agent.harness import scan, write_config

MANUAL = Path(__file__).parents[2] / "docs/discovery.md"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('layuot = "flat"', "layuot: unknown key; did you mean 'layout'?"),
        ('layout = "round"', "layout: expected one of"),
        ("[topology]\nrak = 'a'", "topology.rak: unknown key; did you mean 'rack'?"),
        ('cpu.dedicated = "4-2"', "cpu: dedicated: expected a list such as"),
        ('cpu = {dedicated = "0-3", shared = "3-4"}', "both shared and dedicated: 3"),
        ('traits = ["HW_CPU_X86_AVX22"]', "did you mean 'HW_CPU_X86_AVX2'?"),
        ("inventory.MEMORY.reserved = 1", "did you mean 'MEMORY_MB'?"),
        ("inventory.VCPU.reserved = -1", "inventory.VCPU.reserved: expected a whole number >= 0"),
        ("inventory.VCPU.allocation_ratio = nan", "inventory.VCPU.allocation_ratio: expected"),
        ("inventory.VCPU.total = 4", "VCPU is discovered"),
        ("inventory.VCPU = {min_unit = 4, max_unit = 2}", "min_unit: expected at most max_unit"),
        ('[[nic]]\nmatch = "eth0"', "nic[0]: match: expected a PCI address"),
        ('[[gpu]]\nmodel = "x"', "gpu[0].match: required"),
        ('storage.path = "images"', "expected an absolute path"),
        ('providers.node0.traits = ["CUSTOM_A"]', "expected a key such as root, numa0"),
        ('launch.volume_protocols = ["iSCSI", "nfs"]', "got 'nfs'; NFS takes `shares`"),
        ('launch.shares = {"nas:/a" = "mnt"}', "shares: expected an absolute path"),
        ('launch.storage_ip = "san"', "launch: storage_ip: "),
        ("interval = 0", "interval: expected between"),
        ('name = " "', "name: expected 1 to"),
    ],
)
def test_an_error_names_the_file_the_key_and_what_was_expected(host, text, said):
    with pytest.raises(ConfigError) as error:
        scan(host, text)
    assert str(error.value).startswith(f"{host}/agent.toml: ")
    assert said in str(error.value)


def test_the_manuals_examples_load_and_a_bom_and_crlf_change_nothing(host):
    examples = re.findall(r"```toml\n(.*?)```", MANUAL.read_text(), re.S)
    assert examples
    for example in examples:
        plain = load_settings(host.root, config_file=write_config(host, example)).config
        windows = write_config(host, "\ufeff" + example.replace("\n", "\r\n"))
        assert load_settings(host.root, config_file=windows).config == plain


def test_the_command_line_wins(host):
    file = write_config(host, 'name = "a"\nlibvirt = {enabled = false, uri = "test:///a"}')
    configured = load_settings(host.root, config_file=file)
    assert (configured.name, configured.libvirt_uri) == ("a", None)
    given = load_settings(host.root, "test:///b", name="b", config_file=file)
    assert (given.name, given.libvirt_uri) == ("b", "test:///b")
