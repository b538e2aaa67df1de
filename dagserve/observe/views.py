"""What `Step`'s methods of the same names call. Steps are a layer below, so they import this on first use."""

from typing import TYPE_CHECKING, Any

from dagserve.observe import markup
from dagserve.observe.table import Stats
from dagserve.steps.step import Step

if TYPE_CHECKING:
    import networkx  # type: ignore[import-untyped]

__all__ = ["Stats", "_repr_mimebundle_", "to_dot", "to_mermaid", "to_networkx", "to_svg"]

# networkx is slow to import, and `stats()` comes here too. So each function imports the pictures for itself.


def to_networkx(step: Step[..., Any]) -> "networkx.DiGraph":
    from dagserve.observe.pictures.structure import graph_of

    return graph_of(step)


def to_svg(step: Step[..., Any]) -> str:
    from dagserve.observe.pictures.drawing import draw

    return markup.to_svg(draw(to_networkx(step)))


def to_dot(step: Step[..., Any]) -> str:
    from dagserve.observe.pictures.languages import as_dot

    return as_dot(to_networkx(step))


def to_mermaid(step: Step[..., Any]) -> str:
    from dagserve.observe.pictures.languages import as_mermaid

    return as_mermaid(to_networkx(step))


def _repr_mimebundle_(step: Step[..., Any], include: Any = None, exclude: Any = None) -> dict[str, str]:
    """IPython applies `include` and `exclude` itself."""
    from dagserve.observe.pictures.drawing import draw

    svg = draw(to_networkx(step))
    return {"image/svg+xml": markup.to_svg(svg), "text/html": markup.to_html(svg)}
