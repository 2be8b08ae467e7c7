"""Links: the distributions of the latent error, each with `cdf`, `sf`, `pdf` and `ppf`.

Pass one as `link=` to fix a shape, as in ``links.StudentT(df=4)``.
"""

from clmpy.errors import check_choice
from clmpy.links.base import Link
from clmpy.links.shaped import ArandaOrdaz, LogGamma, StudentT
from clmpy.links.standard import Cauchit, CLogLog, Logit, LogLog, Probit

__all__ = [
    "ArandaOrdaz",
    "CLogLog",
    "Cauchit",
    "Link",
    "LogGamma",
    "LogLog",
    "Logit",
    "Probit",
    "StudentT",
    "get",
]

_LINKS = (Logit(), Probit(), CLogLog(), LogLog(), Cauchit(), ArandaOrdaz(), LogGamma(), StudentT())
_BY_NAME = {link.name: link for link in _LINKS}


def get(link: str | Link) -> Link:
    """Return the link of this name, or the link itself.

    Parameters
    ----------
    link : str or Link
        A name such as ``"probit"``, or a link.

    Returns
    -------
    Link
    """
    if isinstance(link, Link):
        return link
    check_choice("link", link, _BY_NAME)
    return _BY_NAME[link]
