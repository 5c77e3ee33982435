"""Private helpers that have no dependency on the rest of the package, apart from its errors."""
