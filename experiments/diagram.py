"""The diagram of SVD-ViT, drawn around one photo's real tokens and singular vectors."""

from typing import Any

from torch import Tensor

from experiments import pictures


def draw(image: Tensor, x: Tensor, u: Tensor) -> None:
    """`image` is the model's input, `x` its tokens (T, C), and `u` their vectors (T, n)."""
    figure = pictures.Figure(figsize=(9, 5.4))
    page = figure.add_axes((0, 0, 1, 1), xlim=(0, 90), ylim=(0, 54))
    page.axis("off")

    def label(left: float, up: float, text: str, **style: Any) -> None:
        page.text(left, up, text, ha="center", va="center", fontsize=11, **style)

    def box(left: float, up: float, text: str, colour: str = "#e3ecf7", line: str = "-") -> None:
        label(left, up, text, bbox={"boxstyle": "round,pad=0.5", "fc": colour, "ls": line})

    def arrow(*points: tuple[float, float], line: str = "-") -> None:
        page.plot(*zip(*points[:-1], strict=True), color="black", lw=1.3, ls=line)
        style = {"arrowstyle": "-|>", "color": "black", "lw": 1.3, "ls": line, "shrinkA": 0}
        page.annotate("", points[-1], points[-2], arrowprops=style)

    def inset(left: float, bottom: float, width: float, height: float) -> Any:
        place = (left, bottom, width, height)
        return page.inset_axes(place, transform=page.transData, xticks=[], yticks=[])

    def matrix(axis: Any, rows: Tensor) -> None:
        rows = rows[:, :48] / rows.std(1, keepdim=True)
        axis.imshow(rows, cmap="RdBu_r", vmin=-2, vmax=2, aspect="auto", interpolation="nearest")

    # The ViT runs along the top.
    pictures.panel(photo := inset(1, 36, 13, 13), image)
    for edge in range(16, 224, 16):
        photo.axhline(edge, color="white", lw=0.4)
        photo.axvline(edge, color="white", lw=0.4)
    label(7.5, 51.5, "196 patches")
    arrow((14, 42.5), (17.2, 42.5))
    box(22, 42.5, "blocks\n1 to 11")
    arrow((26.2, 42.5), (29.5, 42.5))
    matrix(inset(29.5, 36, 11, 13), x[::8])
    label(35, 51.5, "X: a row per token")
    arrow((40.5, 42.5), (62, 42.5))
    label(51, 44.5, "the patch tokens go on;")
    label(51, 40.5, "[CLS] is dropped")
    box(66.5, 42.5, "block\n12")
    arrow((70.2, 42.5), (74.4, 42.5))
    box(81.5, 42.5, "average the\n[SPC] tokens")
    arrow((81.5, 39.5), (81.5, 35))
    box(81.5, 33, "head: “cup”")

    # SPC runs along the bottom.
    page.fill([1, 75, 75, 1], [1, 1, 30, 30], color="#fdf3e1", zorder=0)
    label(51, 27.8, "SPC", weight="bold")
    arrow((35, 36), (35, 32), (10, 32), (10, 20.5))
    box(10, 17.5, "randomized\nSVD", "#f9d9a0")
    arrow((16.4, 17.5), (20, 17.5))
    for i in range(3):
        pictures.panel(inset(20 + 10.3 * i, 12.5, 10, 10), u[1:, i + 1])
    label(35.3, 24.3, "U: 8 patterns. Here are u₂ to u₄")
    page.text(20, 10.6, "u₁ is not drawn: it shows only a few artifacts", fontsize=9)
    arrow((50.6, 17.5), (60, 17.5))
    label(55.3, 19.5, "Uᵀ X")
    matrix(inset(60, 14.5, 13, 6), u.mT @ x)
    label(66.5, 10.5, "8 [SPC] tokens:\na weighted sum\nper pattern")
    arrow((66.5, 20.5), (66.5, 39.4))
    box(12.5, 5.5, "ID-RSVD, optional:\nlearn the sketch", "white", "--")
    arrow((10, 8.5), (10, 14.5), line="--")
    box(44, 5.5, "SSVA, optional:\nmix 8 patterns into 4", "white", "--")
    arrow((53, 8.5), (53, 17.3), line="--")
    pictures.save(figure, "diagram")
