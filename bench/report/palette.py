"""One colour and one marker for each library, throughout a report."""

from collections.abc import Iterable

# Okabe and Ito's colours, then Paul Tol's. No set this large is safe by hue alone, hence the markers.
_COLOURS = (
    *("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#222222"),
    *("#882255", "#999933", "#332288", "#44AA99", "#AA4499", "#888888", "#117733"),
)
_MARKERS = "os^Dv<>PXph*d"


class Palette:
    def __init__(self, loaders: Iterable[str]) -> None:
        self._places = {loader: place for place, loader in enumerate(sorted(set(loaders)))}

    def colour(self, loader: str) -> str:
        return _COLOURS[self._places[loader] % len(_COLOURS)]

    def marker(self, loader: str, variant: int = 0) -> str:
        """`variant` tells apart several settings of one library in one figure."""
        return _MARKERS[(self._places[loader] + variant) % len(_MARKERS)]
