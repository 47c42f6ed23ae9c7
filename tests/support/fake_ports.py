"""A made-up /sys/class/infiniband."""


def write_port(root, device, is_up=True, rate=400, hw=None, **counters):
    port = root / device / "ports" / "1"
    files = {
        "state": "4: ACTIVE" if is_up else "1: DOWN",
        "phys_state": "5: LinkUp" if is_up else "2: Polling",
        "rate": f"{rate} Gb/sec (4X NDR)",
    }
    files |= {
        f"counters/{name}": value
        for name, value in ({"link_downed": 9, "symbol_error": 500} | counters).items()
    }
    files |= {f"hw_counters/{name}": value for name, value in (hw or {}).items()}
    for name, value in files.items():
        (port / name).parent.mkdir(parents=True, exist_ok=True)
        (port / name).write_text(f"{value}\n")
