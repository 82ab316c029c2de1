"""Looks up a column by name, for every tabular data source."""

from collections.abc import Iterable

from kanzoo.errors import KanzooError, create_unknown_name_error

_MAX_LISTED_COLUMNS = 60


def find_column(role: str, name: str | None, columns: Iterable[str], source: str, option: str | None) -> str:
    """Return the column `name`, or else the only column that matches it ignoring case and surrounding whitespace.

    Args:
        role: The column's purpose, such as `"target"`, for the error message.
        name: The requested column, or `None` if none was specified.
        columns: The available columns.
        source: The file or dataset, for the error message.
        option: The flag that selects the column, or `None` if a saved model determines it.
    """
    column_names = list(columns)
    if name is not None and name in column_names:
        return name
    matches = [column for column in column_names if column.strip().lower() == str(name).lower()]
    if len(matches) == 1:
        return matches[0]
    if name:
        cause = str(create_unknown_name_error(f"{role} column", name, column_names, _MAX_LISTED_COLUMNS))
    else:
        cause = f"Its columns are: {', '.join(column_names[:_MAX_LISTED_COLUMNS])}."
    hint = f"Set the {role} column with {option}." if option else "The model requires this column."
    raise KanzooError(f"{source}: {cause} {hint}")
