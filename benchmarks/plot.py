"""The README's plot of KL against bits."""

from matplotlib import pyplot, ticker

# Each family's label, colour, marker and line.
STYLES = {
    "quick": ("gizquant's default", "#c2185b", "P", "-"),
    "trellis": ("gizquant trellis, --calibrate", "#7b2d8e", "o", "-"),
    "calibrated": ("gizquant, --calibrate --gradients", "#0b5cad", "o", "-"),
    "budget": ("gizquant, --calibrate and a budget", "#009e73", "D", "-"),
    "own samples": ("gizquant, --calibrate on own samples", "#0b5cad", "*", ""),
    "plain": ("gizquant, --plain", "#7fb2e5", "o", ":"),
    "llama.cpp, imatrix": ("llama.cpp with imatrix", "#d55e00", "s", "-"),
    "llama.cpp": ("llama.cpp", "#eeaa66", "s", ":"),
    "comfy-kitchen": ("comfy-kitchen", "#777777", "^", ""),
    "qwix": ("qwix int4, plain rounding", "#777777", "v", ""),
    "qwix, GPTQ": ("qwix int4, GPTQ", "#222222", "v", ""),
}
_NAMED = ("quick", "trellis", "calibrated", "llama.cpp, imatrix")


def _is_aside(family, name):
    """Whether a format is of another kind than those that its family's line joins."""
    return name in ("k4", "w4") or (name == "t4" and family != "trellis")


def plot(rows, path):
    figure, panels = pyplot.subplots(
        1, 2, figsize=(10, 4.6), layout="constrained", width_ratios=(3, 2)
    )
    for panel, model in zip(panels, ("gpt2", "SmolLM2-135M"), strict=True):
        for family, (label, colour, marker, line) in STYLES.items():
            points = sorted(
                (row["bits"], row["kl"], key.split("/")[2])
                for key, row in rows.items()
                if key.startswith(f"{model}/{family}/")
            )
            joined = [point[:2] for point in points if not _is_aside(family, point[2])]
            panel.plot(
                *zip(*joined, strict=True), color=colour, marker=marker, linestyle=line, label=label
            )
            for bits, kl, name in points:
                if family not in _NAMED and not _is_aside(family, name):
                    continue
                panel.plot(bits, kl, color=colour, marker=marker)
                # A point off its line has others close on its right, but for w4, which is last.
                label_on_left = _is_aside(family, name) and name != "w4"
                offset = (-16, -3) if label_on_left else (5, 3)
                panel.annotate(
                    name, (bits, kl), offset, textcoords="offset points", fontsize=8, color=colour
                )
        panel.set(title=model, xlabel="true bits a weight", yscale="log")
        panel.yaxis.set(
            major_locator=ticker.LogLocator(subs=(1, 2, 5)),
            major_formatter="{x:g}",
            minor_formatter=ticker.NullFormatter(),
        )
        panel.margins(x=0.15)
        panel.grid(alpha=0.25)
    panels[0].set_ylabel("KL from the float model (lower is better)")
    figure.legend(
        *panels[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=4,
        fontsize=8,
        frameon=False,
    )
    figure.savefig(path, dpi=120)
