"""Figures as Altair charts, which users can restyle and save."""

import copy
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import altair as alt
import vl_convert

from qrover.core.errors import InputError, did_you_mean
from qrover.report.figures import CONFIG, Figure
from qrover.storage.commit import save_file

SEPARATE = {"scale": dict.fromkeys(("color", "fill", "stroke", "strokeDash"), "independent")}


class _Saved:
    """Unlike Altair's own charts, these show with no network, and replace no file unasked."""

    to_dict: Any
    to_json: Any

    def svg(self) -> str:
        return vl_convert.vegalite_to_svg(self.to_dict(validate=False))

    def save(self, path: str | os.PathLike[str], overwrite: bool = False, *, scale_factor: float = 2) -> Path:
        """Write a .svg, .png, .pdf or .json file."""
        writers = {
            ".svg": lambda: self.svg().encode(),
            ".png": lambda: vl_convert.svg_to_png(self.svg(), scale=scale_factor),
            ".pdf": lambda: vl_convert.svg_to_pdf(self.svg()),
            ".json": lambda: self.to_json().encode(),
        }
        if (suffix := Path(path).suffix.lower()) not in writers:
            raise InputError(f"A figure is saved as {', '.join(writers)}, so {path} will not do.")
        return save_file(path, writers[suffix](), overwrite)

    def _repr_mimebundle_(self, *_: object, **__: object) -> dict[str, str]:
        return {"image/svg+xml": self.svg()}

    def _repr_svg_(self) -> str:
        return self.svg()


class OneFigure(_Saved, alt.LayerChart):  # type: ignore[misc]
    @property
    def titles(self) -> list[str]:
        return [str(self.title)]


class Figures(_Saved, alt.VConcatChart):  # type: ignore[misc]
    """One above the other."""

    @property
    def titles(self) -> list[str]:
        return [str(each.title) for each in self.vconcat]


Plot = OneFigure | Figures


def plot_of(figures: Sequence[Figure], which: int | str | None) -> Plot:
    """All figures, or one: by its position, or the first whose title has these words in it."""
    if which is None:
        charts = [_chart(alt.LayerChart, each) for each in figures]
        return Figures(vconcat=charts, resolve=SEPARATE, spacing=30).configure(**copy.deepcopy(CONFIG))
    titles = [figure.title for figure in figures]
    if isinstance(which, str):
        if not (matches := [x for x in figures if which.casefold() in x.title.casefold()]):
            raise InputError(f"There is no figure {which!r}. {did_you_mean(which, titles)}")
        figures, which = matches, 0
    if not -len(figures) <= which < len(figures):
        raise InputError(f"There is no figure {which}. The result has {len(figures)}, counted from 0.")
    return _chart(OneFigure, figures[which]).configure(**copy.deepcopy(CONFIG))


def _chart(kind: Any, figure: Figure) -> Any:
    """The data is left as it is, since Altair would take seconds to check each cell."""
    spec = figure.titled_spec()
    layers = [alt.Chart(**x | {"encoding": alt.FacetedEncoding(**x["encoding"])}) for x in spec.pop("layer")]
    return kind(layer=layers, **spec)
