"""The list of commands and `moorage --help`. Importing Typer alone costs ten Python starts."""

COMMANDS = {
    "up": ("up", "Run a reconciler and an agent for this machine."),
    "serve": ("serve", "Run the reconciler."),
    "find": ("find", "Find guests, hosts, devices and more by a name, UUID or address."),
    "tree": ("hosts", "Show provider trees, with usage and traits."),
    "hosts": ("evacuation", "List hosts; drain, evacuate or retire one, or withhold a device."),
    "devices": ("find", "List every GPU, or other cards, and who holds each."),
    "reshape": ("reshape", "Preview what a new agent configuration would do to a host's tree."),
    "heal": ("heal", "Find drift between allocations and guests, and repair it."),
    "history": ("history", "Show the journal of reshapes and repairs."),
    "undo": ("heal", "Reverse a heal run."),
    "holds": ("heal", "List or lift the holds that keep consumers from being healed."),
    "findings": ("findings", "Accept a heal finding for a time, or list those accepted."),
    "adoption": ("adoption", "Give adopted guests to projects by name or host."),
    "explain": ("advice", "Say why a request fits nowhere, and what would make it fit."),
    "capacity": ("advice", "Say how many more of a request fit."),
    "plan": (
        "applied_plans",
        "Plan moves: make room, rebalance, repair, drain, or survive a loss.",
    ),
    "instance": ("actions", "Create, list, start, stop, resize and delete guests."),
    "group": ("group", "Create, list, change and delete placement groups."),
    "flavor": ("catalogue", "Create, list, show and delete flavors."),
    "image": ("catalogue", "Create, list, show and delete images."),
    "network": ("catalogue", "Create, list, show and delete networks."),
    "volume": ("catalogue", "Create, list, show and delete volumes."),
    "ssh-key": ("ssh_key", "Keep SSH keys by name in a project."),
    "quota": ("quota", "Show and set a project's quota."),
    "import": ("transfer", "Copy an OpenStack Placement into the ledger."),
    "export": ("transfer", "Copy the ledger into an empty OpenStack Placement."),
    "token": ("token", "Create, list and revoke tokens."),
    "install": ("install", "Install systemd units and example configuration."),
    "doctor": ("doctor", "Check this hypervisor or control node, and say how to fix it."),
    "db": ("db", "Migrate, back up and restore the database."),
}
"""For each, the module of `cli.commands` that declares it, and its summary."""

_HELP = """\
Usage: moorage COMMAND [OPTIONS]

  Keep the books of a libvirt fleet true.

Commands:
{commands}

Options:
  -h, --help            Show this message, or after a command, its own.
  --version             Show the version.
  --install-completion  Install completion for the current shell.
  --show-completion     Print that completion instead.

Examples:
  moorage up --once    see this machine's tree and its guests
  moorage up --demo    try everything on a simulated fleet
  moorage heal         preview repairs; add --apply to make them"""


def overview() -> str:
    lines = (f"  {name:<10}{summary}" for name, (_, summary) in COMMANDS.items())
    return _HELP.format(commands="\n".join(lines))
