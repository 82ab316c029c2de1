"""The options for reading a table file. The readers are imported on use, since pandas is slow to import."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kanzoo.errors import check_choice

if TYPE_CHECKING:
    import pandas as pd

    from kanzoo.data.tables.cells import RawTable
    from kanzoo.data.tables.schema import Schema


@dataclass
class TableSource:
    """How to read the table.

    Args:
        sheet: The sheet of a workbook that has several.
        decimal: The decimal mark, . or ,. Needed only if the numbers do not show it.
        day_first: Whether 01/02 is the first of February. Needed only if the dates do not show it.
    """

    sheet: str | None = None
    decimal: str | None = None
    day_first: bool | None = None

    def read_cells(self, path: str) -> "RawTable":
        from kanzoo.data.tables.files import read_table

        if self.decimal is not None:
            check_choice("data.decimal", self.decimal, [".", ","])
        return read_table(Path(path).expanduser(), self.sheet)

    def parse_cells(self, table: "RawTable", schema: "Schema") -> tuple["pd.DataFrame", "Schema"]:
        from kanzoo.data.tables.schema import parse_table

        return parse_table(table, schema, decimal=self.decimal, day_first=self.day_first)
