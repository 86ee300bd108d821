"""Share out the rows of a tile among teams of lanes, so that few are left without one."""

from __future__ import annotations

from typing import NamedTuple

from cupyloss._layout import SECTOR_BYTES, ceil_div, floor_power_of_two, round_up
from cupyloss._plan import Device

MIN_LANE_COLUMNS = 4
# What a team spends on a tile besides its rows, in the time of one of them.
TEAM_COST = 1
# The number of teams may change by this share, if that saves this share of the time. The further it
# goes from the tuned one, the more it must save.
REACH, MIN_GAIN = 0.5, 0.05


class Teams(NamedTuple):
    lanes: int
    number: int
    rows: int
    """Of each team."""
    is_few: bool
    """Whether the rows are so few that the lanes would change with the batch size."""

    @property
    def height(self) -> int:
        return self.number * self.rows


def share_out(device: Device, threads: int, height: int, width: int, *, is_few: bool) -> Teams:
    lanes = min(threads // height, device.wave, floor_power_of_two(width // MIN_LANE_COLUMNS)) or 1
    number = max(min(threads // lanes, height), device.wave // lanes)
    return Teams(lanes, number, ceil_div(height, number), is_few)


def fitted(device: Device, teams: Teams, length: int, itemsize: int) -> Teams | None:
    """Return teams that cover an axis of `length` rows sooner, if there are any.

    A tile takes as long however few rows it has, so 520 rows cost twice as much as 512.
    """
    # Blocks are whole waves, and tiles begin with a sector.
    step = max(device.wave // teams.lanes, SECTOR_BYTES // itemsize)
    least = round_up(int((1 - REACH) * teams.number) or 1, step)
    most = min(int((1 + REACH) * teams.number), device.max_threads // teams.lanes)

    def cost(own: Teams) -> float:
        doubt = 1 + MIN_GAIN * abs(own.number / teams.number - 1)
        return ceil_div(length, own.height) * own.number * (own.rows + TEAM_COST) * doubt

    # No team takes more rows than before, since each needs registers.
    choices = (
        teams._replace(number=number, rows=rows)
        for number in range(least, most + 1, step)
        for rows in (teams.rows, ceil_div(3 * teams.rows, 4))
    )
    best = min(choices, key=cost, default=teams)
    return best if cost(best) < (1 - MIN_GAIN) * cost(teams) else None
