"""Figures as people read them."""


def duration(nanoseconds: float) -> str:
    for unit, scale in (("s", 1e9), ("ms", 1e6), ("µs", 1e3)):
        if nanoseconds >= 0.9995 * scale:
            value = nanoseconds / scale
            return f"{value:.{0 if value >= 99.95 else 1}f} {unit}"
    return f"{nanoseconds:.0f} ns"


def rough_duration(nanoseconds: float) -> str:
    """With the two digits that a simulation deserves."""
    return duration(float(f"{nanoseconds:.2g}"))


def size(n_bytes: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if n_bytes >= scale:
            return f"{n_bytes / scale:,.1f}".removesuffix(".0") + f" {unit}"
    return f"{n_bytes} B"


def counted(n: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith(("ch", "ss")) else "s")
    return f"{n:,} {noun if n == 1 else plural.replace('copys', 'copies')}"
