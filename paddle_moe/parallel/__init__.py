"""Layouts, process groups and the expert exchange. `launch` starts and supervises the ranks."""

from typing import TYPE_CHECKING

from paddle_moe._lazy import lazy_names

if TYPE_CHECKING:
    from paddle_moe.parallel.group import Group as Group
    from paddle_moe.parallel.launch.context import join as join
    from paddle_moe.parallel.launch.errors import RankError as RankError
    from paddle_moe.parallel.layout import Layout as Layout
    from paddle_moe.parallel.ranks import Ranks as Ranks

__all__, __getattr__ = lazy_names(__name__)
