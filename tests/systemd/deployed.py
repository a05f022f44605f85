"""A container in which the deployment page has been followed."""

import contextlib
import json

import trustme

from tests.support.waiting import until
from tests.systemd.container import booted

_LIBVIRT = """
mkdir -p /etc/libvirt /var/lib/libvirt/images /var/log/libvirt
id libvirt-qemu || useradd --system --user-group libvirt-qemu
printf 'auth_unix_ro = "none"\\nauth_unix_rw = "none"\\nunix_sock_rw_perms = "0700"\\n' \
    > /etc/libvirt/libvirtd.conf
printf '%s\\n' 'security_driver = "none"' 'remember_owner = 0' 'cgroup_controllers = []' \
    'namespaces = []' 'stdio_handler = "file"' 'max_core = 0' > /etc/libvirt/qemu.conf
printf '[Service]\\nType=notify\\nExecStart=/usr/sbin/libvirtd\\n' \
    > /etc/systemd/system/libvirtd.service
systemctl daemon-reload; systemctl start libvirtd
"""


@contextlib.contextmanager
def deployed(directory):
    """A reconciler and an agent, from the relocatable virtualenv `directory/shared/moorage`."""
    shared = directory / "shared"
    authority = trustme.CA()
    authority.cert_pem.write_to_path(shared / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(shared / "s.pem")
    with booted(directory) as container:
        container.sh(f"""
            cp -a /mnt/moorage /opt/moorage
            {_LIBVIRT}
            moorage install reconciler
            install -m 640 -g moorage /mnt/s.pem /etc/moorage/server.pem
            printf '[tls]\\ncert = "%s"\\nkey = "%s"\\n' /etc/moorage/server.pem \
                /etc/moorage/server.pem >> /etc/moorage/reconciler.toml
            systemctl enable --now moorage moorage-heal.timer

            moorage install agent
            install -m 644 /mnt/ca.pem /etc/moorage/ca.pem
            printf 'MOORAGE_URL=https://127.0.0.1:8778\\nMOORAGE_CA_FILE=/etc/moorage/ca.pem\\n' \
                > /etc/moorage/agent.env
            (umask 077; moorage token join > /etc/moorage/join.token)
            systemctl enable --now moorage-agent
        """)
        reports(container)
        yield container


def reports(machine):
    """Wait for a fresh report in which every source was read."""

    def complete():
        hosts = json.loads(machine.sh("sleep 1; moorage hosts --json"))["hosts"]
        return [each for each in hosts if each["freshness"] == "fresh" and not each["incomplete"]]

    try:
        until(complete, "a complete report", 120)
    except AssertionError as error:
        raise AssertionError(machine.journal()) from error
