# Set-up shared by the scripts. Source it. It reports on stderr, so stdout stays the command's.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
export PATH="$root/.venv/bin:$root/.tools/bin:$PATH:/usr/sbin"
export UV_PROJECT_ENVIRONMENT="$root/.venv"
export UV_SYSTEM_CERTS=${UV_SYSTEM_CERTS:-true}
unset VIRTUAL_ENV

libvirt_build_packages=(gcc libc6-dev libvirt-dev pkg-config python3-dev)
unpacked_servers=(
  galera-4 haproxy lsof mariadb-client-core mariadb-server mariadb-server-core rsync tgt
)

say() { echo "setup: $*" >&2; }

missing_packages() {
  local package
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Abbrev}' "$package" 2>/dev/null) == ?i* ]] || echo "$package"
  done
}

# Installs the Debian packages that are missing. Fails, naming them, when it cannot.
install_packages() {
  local missing as_root=() output
  if ! command -v apt-get >/dev/null; then
    say "this is not Debian or Ubuntu; make sure that you have the equivalents of: $*"
    return 0
  fi
  mapfile -t missing < <(missing_packages "$@")
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || as_root=(sudo -n)
  if "${as_root[@]}" true 2>/dev/null; then
    say "installing the Debian packages ${missing[*]}"
    output=$(
      "${as_root[@]}" apt-get update 2>&1
      "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y \
        -o DPkg::Lock::Timeout=300 --no-install-recommends "${missing[@]}" 2>&1
    ) && return 0
    tail -n 5 <<<"$output" >&2
  fi
  say "cannot install ${missing[*]}; run: sudo apt-get install ${missing[*]}"
  return 1
}

# Brings .venv in line with uv.lock. The arguments go to `uv sync`.
sync_virtualenv() {
  if ! command -v uv >/dev/null; then
    [[ -s /etc/ssl/certs/ca-certificates.crt ]] || install_packages ca-certificates || true
    say "installing uv into .tools"
    python3 "$root/scripts/lib/fetch_uv.py" "$root/uv.lock" "$root/.tools/bin"
  fi
  if [[ ! -d $root/.venv ]]; then
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
      say "python3 is older than 3.11, so uv will find or download a newer one"
    say "installing the Python packages of uv.lock into .venv"
  fi
  uv sync --quiet --frozen --inexact --project "$root" "$@" || return
  # Where PYTHONDONTWRITEBYTECODE is set, every start would compile the checkout again.
  "$root/.venv/bin/python" -m compileall -q "$root"/{agent,common,reconciler} >&2
}

has_libvirt_binding() { "$root/.venv/bin/python" -c 'import libvirt' 2>/dev/null; }

# Unpacks a Debian package into the current directory, even where apt has no package lists yet.
unpack_package() {
  local own_lists=(-o "Dir::State::lists=$PWD/lists" -o "Dir::Cache=$PWD/lists")
  rm -f ./*.deb
  apt-get download "$1" || {
    mkdir -p lists/partial && apt-get "${own_lists[@]}" update &&
      apt-get "${own_lists[@]}" download "$1"
  }
  rm -rf lists
  dpkg-deb -x ./*.deb .
}

# Debian's own build of the binding needs no compiler, and unpacking it needs no root.
borrow_libvirt_binding() {
  local unpacked="$root/.tools/python3-libvirt" site
  local from=/usr/lib/python3/dist-packages
  mkdir -p "$unpacked/binding"
  if [[ ! -e $from/libvirt.py ]]; then
    [[ -z $(missing_packages libvirt0) ]] || return 1
    say "unpacking the Debian package python3-libvirt into .tools"
    (cd "$unpacked" && unpack_package python3-libvirt) &>/dev/null || return 1
    from=$unpacked$from
  fi
  ln -sf "$from"/libvirt*.py "$from"/libvirtmod*.so "$unpacked/binding"
  site=$("$root/.venv/bin/python" -c 'import site; print(site.getsitepackages()[0])')
  echo "$unpacked/binding" >"$site/python3-libvirt.pth"
  has_libvirt_binding
}

# Unpacks servers, and the libraries that they lack, into .tools/servers. Installing them would
# start them, or push out the machine's own MySQL.
unpack_servers() {
  local into="$root/.tools/servers" scratch status=0
  [[ $(cat "$into/packages" 2>/dev/null) != "${unpacked_servers[*]}" ]] || return 0
  say "unpacking the Debian packages ${unpacked_servers[*]} into .tools"
  scratch=$(mktemp -d)
  mkdir -p "$into"
  (
    cd "$scratch" && mkdir -p lists/partial || exit
    apt=(apt-get -o "Dir::State::lists=$PWD/lists" -o "Dir::Cache=$PWD/lists")
    "${apt[@]}" update || exit
    mapfile -t libraries < <(
      "${apt[@]}" install --simulate --no-install-recommends "${unpacked_servers[@]}" |
        awk '$1 == "Inst" && $2 ~ /^lib/ { print $2 }'
    )
    "${apt[@]}" download "${unpacked_servers[@]}" "${libraries[@]}" || exit
    for package in ./*.deb; do dpkg-deb -x "$package" "$into" || exit; done
    echo "${unpacked_servers[*]}" >"$into/packages"
  ) &>"$scratch/log" || status=$?
  ((status == 0)) || say "cannot unpack them, so this machine's own must do: $(tail -n 3 "$scratch/log")"
  rm -rf "$scratch"
}
