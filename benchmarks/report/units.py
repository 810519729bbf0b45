"""Numbers with their units, to three significant digits. What was not measured is blank."""


def digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def seconds(value: float | None) -> str:
    if value is None:
        return ""
    scale, unit = (1e6, "µs") if value < 1e-3 else (1e3, "ms") if value < 1 else (1, "s")
    return f"{digits(value * scale)} {unit}"


def size(count: float | None) -> str:
    if count is None:
        return ""
    power = min(max((int(count).bit_length() - 1) // 10, 1), 3)
    return f"{digits(count / 1024**power)} {'KMG'[power - 1]}iB"


def ratio(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.2f}x" if value < 10 else f"{value:.0f}x"


def share(value: float | None) -> str:
    return "" if value is None else f"{value:.0%}"


def count(value: int | None) -> str:
    return "" if value is None else f"{value:,}"
