"""The types that cross between processes. They import nothing from the rest of the engine, and no torch."""
