"""Print the manual's table of options: `python -m docs.options_table`."""

from renn_tf.options import BY_METHOD, Option


def format_options_table() -> str:
    """Return the table in `docs/methods.md`, with a row for each option of each method."""
    lines = ["| Method | Option | Default | Accepts | Meaning |", "|---|---|---|---|---|"]
    for method, options in BY_METHOD.items():
        for name, option in options.describe().items():
            cells = [
                f"`{method}`",
                f"`{name}`",
                _format_default(option),
                option.constraint.description,
                option.help,
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _format_default(option: Option) -> str:
    return "" if option.default is None else f"`{option.default}`"


if __name__ == "__main__":
    print(format_options_table())
