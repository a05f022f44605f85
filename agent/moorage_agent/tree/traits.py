"""The standard traits that facts stand for."""

from moorage_agent.discovery.net import Link
from moorage_agent.discovery.processor import Processor
from moorage_agent.names import STANDARD_TRAITS, custom

_ARCHITECTURES = {"armv7l": "ARMV7", "armv6l": "ARMV6", "i386": "I686", "i586": "I686"}

# Flags whose trait is not simply the flag in capitals, less its underscores.
_X86_FLAGS = {
    "aes": ("AESNI",),
    "amd_ibpb": ("AMD_IBPB",),
    "amd_ssb_no": ("AMD_NO_SSB",),
    "amd_ssbd": ("AMD_SSBD",),
    "bmi1": ("BMI",),
    "fma": ("FMA3",),
    "gfni": ("AVX512GFNI",),
    "pclmulqdq": ("CLMUL",),
    "pni": ("SSE3",),
    "rtm": ("TSX",),
    "sev": ("AMD_SEV",),
    "sev_es": ("AMD_SEV_ES",),
    "sev_snp": ("AMD_SEV_SNP",),
    "sha_ni": ("SHA",),
    "svm": ("SVM", "AMD_SVM"),
    "tdx_host_platform": ("INTEL_TDX",),
    "vaes": ("AVX512VAES",),
    "virt_ssbd": ("AMD_VIRT_SSBD",),
    "vmx": ("VMX", "INTEL_VMX"),
    "vpclmulqdq": ("AVX512VPCLMULQDQ",),
}
# Flags that both makers' processors show, but whose trait names the maker.
_INTEL_FLAGS = {"ibrs": "SPEC_CTRL", "md_clear": "MD_CLEAR", "pcid": "PCID", "ssbd": "SSBD"}
_AMD_FLAGS = {"ibpb": "IBPB", "ssbd": "SSBD"}

_OFFLOADS = {
    "rx-checksum": "RX",
    "rx-gro": "GRO",
    "rx-hashing": "RXHASH",
    "rx-lro": "LRO",
    "rx-ntuple-filter": "FDF",
    "rx-vlan-hw-parse": "RXVLAN",
    "tx-checksum-ip-generic": "TX",
    "tx-checksum-ipv4": "TX",
    "tx-checksum-sctp": "SCS",
    "tx-generic-segmentation": "GSO",
    "tx-gre-segmentation": "GRE",
    "tx-scatter-gather": "SG",
    "tx-tcp-segmentation": "TSO",
    "tx-udp-fragmentation": "UFO",
    "tx-udp_tnl-segmentation": "TXUDP",
    "tx-vlan-hw-insert": "TXVLAN",
    "tx-vlan-stag-hw-insert": "QINQ",
}


def processor_traits(processor: Processor) -> frozenset[str]:
    architecture = processor.architecture or ""
    names = {f"HW_ARCH_{_ARCHITECTURES.get(architecture, architecture.upper())}"}
    if architecture and not names & STANDARD_TRAITS:
        return frozenset({custom("ARCH", architecture)})
    if architecture in ("x86_64", "i686"):
        names |= {f"HW_CPU_X86_{suffix}" for suffix in _x86_suffixes(processor)}
    elif architecture == "aarch64":
        names |= {f"HW_CPU_AARCH64_{flag.upper()}" for flag in processor.flags}
    elif architecture == "ppc64le":
        names.add(f"HW_CPU_PPC64LE_POWER{processor.power_generation}")
    return STANDARD_TRAITS & names


def _x86_suffixes(processor: Processor) -> set[str]:
    suffixes: set[str] = set()
    for flag in processor.flags:
        suffixes.update(_X86_FLAGS.get(flag, [flag.replace("_", "").upper()]))
        if processor.vendor == "GenuineIntel" and flag in _INTEL_FLAGS:
            suffixes.add(f"INTEL_{_INTEL_FLAGS[flag]}")
        if processor.vendor == "AuthenticAMD" and flag in _AMD_FLAGS:
            suffixes.add(f"AMD_{_AMD_FLAGS[flag]}")
    return suffixes


def link_traits(link: Link) -> set[str]:
    traits = {f"HW_NIC_OFFLOAD_{_OFFLOADS[name]}" for name in link.features & _OFFLOADS.keys()}
    abilities = {
        "HW_NIC_MULTIQUEUE": link.multiqueue,
        "HW_NIC_OFFLOAD_RDMA": link.rdma,
        "HW_NIC_OFFLOAD_SWITCHDEV": link.switchdev,
    }
    return traits | {trait for trait, has in abilities.items() if has}
