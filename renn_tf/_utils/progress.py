"""Progress bars."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.progress import track


def track_progress[Item](items: Sequence[Item], description: str) -> Iterable[Item]:
    """Iterate over `items`, with a progress bar on stderr if stderr is a terminal."""
    console = Console(stderr=True)
    return track(items, description, console=console, transient=True, disable=not console.is_terminal)
