"""The hardware and software description that accompanies a measurement. It contains no user name, host name or path."""

import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import psutil

from mlx_cot.runtime.device import is_cpu_device
from mlx_cot.runtime.version import __version__


def describe_machine() -> dict[str, Any]:
    """Return the chip, core count, memory in GiB, GPU name (or None), operating system and library versions."""
    has_gpu = not is_cpu_device()
    return {
        "chip": _get_processor_name(),
        "cores": os.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 2**30),
        "gpu": mx.device_info().get("device_name", "unnamed") if has_gpu else None,
        "system": f"macOS {platform.mac_ver()[0]}" if sys.platform == "darwin" else platform.system(),
        "versions": {
            "mlx-cot": __version__,
            "MLX": mx.__version__,  # type: ignore[attr-defined]
            "NumPy": np.__version__,
            "Python": platform.python_version(),
        },
    }


def format_machine(machine: dict[str, Any]) -> str:
    """Format the result of `describe_machine` as two lines."""
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    hardware = f"{machine['chip']}, {machine['cores']} cores, {machine['memory_gb']} GB"
    return f"{hardware}, GPU: {machine['gpu'] or 'none'}\n{machine['system']}, {versions}"


def _get_processor_name() -> str:
    if sys.platform == "darwin":
        return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    return names[0].partition(": ")[2] if names else platform.machine()
