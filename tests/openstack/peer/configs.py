"""The configuration files of the real services."""

PASSWORD = "only-for-this-test"


def credentials(keystone, user="admin"):
    return f"""\
auth_type = password
auth_url = {keystone}/v3
username = {user}
password = {PASSWORD}
project_name = {user}
user_domain_name = Default
project_domain_name = Default
region_name = RegionOne
"""


def keystone_conf(directory):
    return f"""\
[database]
connection = sqlite:///{directory}/keystone.db
sqlite_synchronous = false
[identity]
password_hash_rounds = 4
[fernet_tokens]
key_repository = {directory}/fernet
[fernet_receipts]
key_repository = {directory}/fernet
[credential]
key_repository = {directory}/fernet
"""


def placement_conf(directory, keystone):
    return f"""\
[placement_database]
connection = sqlite:///{directory}/placement.db
sqlite_synchronous = false
sync_on_startup = true
[api]
auth_strategy = keystone
[keystone_authtoken]
www_authenticate_uri = {keystone}
{credentials(keystone)}"""


def neutron_conf(directory, keystone, events):
    """With `events` it posts to the catalog's compute endpoint."""
    return f"""\
[DEFAULT]
transport_url = fake:/
core_plugin = ml2
service_plugins = qos,placement
state_path = {directory}
api_paste_config = {directory}/neutron-paste.ini
agent_down_time = 86400
pagination_max_limit = 3
notify_nova_on_port_status_changes = {events}
notify_nova_on_port_data_changes = {events}
send_events_interval = 1
dhcp_agent_notification = false
[database]
connection = sqlite:///{directory}/neutron.db?timeout=60
sqlite_synchronous = false
[oslo_concurrency]
lock_path = {directory}
[ml2]
type_drivers = flat,local,vlan
mechanism_drivers = openvswitch,sriovnicswitch,fake_agent
extension_drivers = qos,port_security
[ml2_type_vlan]
network_vlan_ranges = physnet0,physnet1
[nova]
{credentials(keystone, "service")}
[placement]
{credentials(keystone)}
[keystone_authtoken]
www_authenticate_uri = {keystone}
{credentials(keystone)}"""


def nova_conf(directory, keystone, stub):
    return f"""\
[DEFAULT]
transport_url = fake:/
compute_driver = fake.FakeLiveMigrateDriver
state_path = {directory}
reclaim_instance_interval = 86400
shelved_offload_time = 0
service_down_time = 600
log_options = false
[api]
max_limit = 3
[api_database]
connection = sqlite:///{directory}/api.db?timeout=60
sqlite_synchronous = false
[database]
connection = sqlite:///{directory}/cell1.db?timeout=60
sqlite_synchronous = false
[oslo_concurrency]
lock_path = {directory}
[vnc]
enabled = false
[quota]
driver = nova.quota.NoopQuotaDriver
[glance]
endpoint_override = {stub}
[neutron]
{credentials(keystone, "service")}
[placement]
{credentials(keystone)}
[keystone_authtoken]
www_authenticate_uri = {keystone}
{credentials(keystone, "service")}"""


def glance_conf(directory, keystone):
    return f"""\
[DEFAULT]
transport_url = fake:/
enabled_backends = files:file
enabled_import_methods = []
api_limit_max = 3
limit_param_default = 3
[database]
connection = sqlite:///{directory}/glance.db?timeout=60
sqlite_synchronous = false
[paste_deploy]
flavor = keystone
[glance_store]
default_backend = files
[files]
filesystem_store_datadir = {directory}/images
[os_glance_staging_store]
filesystem_store_datadir = {directory}/staging
[os_glance_tasks_store]
filesystem_store_datadir = {directory}/tasks
[image_format]
require_image_format_match = false
gpt_safety_checks_nonfatal = mbr
[keystone_authtoken]
www_authenticate_uri = {keystone}
{credentials(keystone, "service")}"""


def cinder_conf(directory, keystone, share, iscsi_port):
    return f"""\
[DEFAULT]
transport_url = fake:/
host = cinder
state_path = {directory}
api_paste_config = {directory}/cinder-paste.ini
resource_query_filters_file = {directory}/resource_filters.json
enabled_backends = nfs,iscsi,fc
osapi_max_limit = 3
service_down_time = 86400
quota_volumes = -1
quota_gigabytes = -1
log_options = false
[database]
connection = sqlite:///{directory}/cinder.db?timeout=60
sqlite_synchronous = false
[oslo_concurrency]
lock_path = {directory}
[nfs]
volume_backend_name = nfs
volume_driver = cinder_drivers.Share
nas_host = 127.0.0.1
nas_share_path = /volumes
nas_secure_file_operations = true
nas_secure_file_permissions = false
nfs_mount_point_base = {share}
[iscsi]
volume_backend_name = iscsi
volume_driver = cinder_drivers.Iscsi
target_port = {iscsi_port}
volumes_dir = {directory}/luns
[fc]
volume_backend_name = fc
volume_driver = cinder_drivers.FibreChannel
target_helper = fake
[nova]
{credentials(keystone, "service")}
[keystone_authtoken]
www_authenticate_uri = {keystone}
service_token_roles_required = true
{credentials(keystone, "service")}"""
